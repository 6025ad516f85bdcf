"""Which rows make an update, and which worker takes which of them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vrec.data.chains import sharing_order


def epoch_batches(chains: Tensor, batch_size: int, seed: int, epoch: int) -> tuple[Tensor, ...]:
    """Every row once, with the `chains` [rows] shuffled. Nothing else decides the global batches."""
    places = np.random.default_rng([seed, epoch]).permutation(int(chains.max()) + 1).argsort()
    return torch.from_numpy(places)[chains].argsort(stable=True).split(batch_size)


@dataclass(frozen=True)
class Slicer:
    """Cuts a global batch into micro-batches that cost about `budget` at most."""

    chains: Tensor  # [rows]
    lengths: Tensor  # [rows], of which a row pays only for what it adds to its chain
    overheads: Tensor | None  # [rows], what each row costs besides; None makes the budget a number of rows
    budget: int
    rank: int
    workers: int

    def __call__(self, batch: Tensor) -> Iterator[tuple[Tensor, float]]:
        """This worker's micro-batches, each with its weight.

        ZeRO needs equally many passes on all workers, so one without rows repeats a row at weight 0.
        """
        batch = batch[sharing_order(self.chains[batch], self.lengths[batch])]
        lengths, continues = self.lengths[batch], self.chains[batch].diff() == 0
        added = torch.cat([lengths[:1], lengths[1:] - lengths[:-1] * continues])
        costs = torch.ones_like(added) if self.overheads is None else self.overheads[batch] + added
        total = int(costs.sum())
        passes = min(math.ceil(total / (self.budget * self.workers)), math.ceil(len(batch) / self.workers))
        parts = (costs.cumsum(0) - costs) * (passes * self.workers) // total
        for part in range(self.rank, passes * self.workers, self.workers):
            rows = batch[parts == part]
            yield (rows, 1.0) if len(rows) else (batch[:1], 0.0)
