"""Passing a global batch through the engine, so that the result does not depend on its micro-batches."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from vrec.data.chains import chains
from vrec.errors import DivergenceError
from vrec.methods.interface import Objective
from vrec.model.batch import Batch
from vrec.tensors import Tensors, row_count, take
from vrec_platform.compute import ComputeSettings
from vrec_platform.train.batches import Slicer
from vrec_platform.train.loss import add_loss_weights

_CPU_ACTIVATION_BYTES = 3 * 2**30
_MAX_CPU_POSITIONS = 4096  # beyond it, attention wastes more on rows of unequal length than batching gains


class PassEngine(Protocol):
    """The part of `Engine` that runs micro-batches."""

    def run(self, batch: Batch, *, training: bool) -> Tensors: ...

    def get_activation_memory(self) -> int: ...


class LossAccumulator:
    """Each term's sum and denominator. The sums stay on the device until `compute_means`."""

    def __init__(self, coefficients: dict[str, float], description: str = "loss") -> None:
        self._coefficients, self._description = coefficients, description
        self._names: list[str] = []
        self._sums: Tensor | float = 0.0
        self._row_count, self._counts = 0, Counter[str]()

    def add_sums(self, sums: Tensors) -> None:
        self._names, self._sums = list(sums), self._sums + torch.stack(list(sums.values())).double()

    def add_counts(self, row_count: int, counts: dict[str, int]) -> None:
        self._row_count += row_count
        self._counts.update(counts)

    def compute_means(self) -> dict[str, float]:
        """Return each term's mean over all workers, and their weighted `total`. It is collective."""
        assert isinstance(self._sums, Tensor)
        sums, means = self._sums.clone(), {}
        dist.all_reduce(sums)
        for name, value in zip(self._names, sums.tolist(), strict=True):
            if not math.isfinite(value):
                raise DivergenceError(f"the {self._description} term {name!r} is {value}")
            means[name] = value / max(1, self._counts.get(name, self._row_count))
        return means | {"total": sum(weight * means[name] for name, weight in self._coefficients.items())}


@dataclass(frozen=True)
class CollatedBatch:
    """This worker's micro-batches of a global batch, and the denominators of the whole batch."""

    micro_batches: Iterable[Batch]
    row_count: int
    counts: dict[str, int]
    training: bool

    def run(self, engine: PassEngine, losses: LossAccumulator) -> None:
        """Add the batch's terms to `losses`. In training, its gradient is left in the engine."""
        losses.add_counts(self.row_count, self.counts)
        for micro_batch in self.micro_batches:
            losses.add_sums(engine.run(micro_batch, training=self.training))


class BatchRunner:
    """The rows of a split, with what is known of them before any pass. Create it before the engine."""

    def __init__(
        self, rows: Tensors, objective: Objective, compute: ComputeSettings, *, chained: bool
    ) -> None:
        self.rows, self.size = rows, row_count(rows)
        self.chains = chains(rows["history"]) if chained and "history" in rows else torch.arange(self.size)
        self._objective, self._compute = objective, compute
        self._counts, self._costs = objective.counts(rows), objective.estimate_costs(rows)
        self._slicer: Slicer | None = None

    def collate(self, engine: PassEngine, indices: Tensor, *, training: bool) -> CollatedBatch:
        """Prepare the global batch of the rows `indices`: at once in training, and otherwise as it runs.

        It also switches the objective to the mode `training`, on which collation may depend.
        """
        self._slicer = self._slicer or self._create_slicer(engine)
        if self._objective.training != training:
            self._objective.train(training)
        counts = {name: int(column[indices].sum()) for name, column in self._counts.items()}
        # DeepSpeed averages the workers' gradients, and the loss is their sum.
        term_weights = [
            dist.get_world_size() * coefficient / max(1, counts.get(name, len(indices)))
            for name, coefficient in self._objective.coefficients.items()
        ]
        micro_batches = (self._collate_rows(*part, term_weights) for part in self._slicer(indices))
        return CollatedBatch(
            list(micro_batches) if training else micro_batches, len(indices), counts, training
        )

    def _collate_rows(self, indices: Tensor, row_weight: float, term_weights: list[float]) -> Batch:
        batch = self._objective.collate(take(self.rows, indices))
        add_loss_weights(batch, torch.full((len(indices),), row_weight), term_weights)
        return batch

    def _create_slicer(self, engine: PassEngine) -> Slicer:
        compute, costs, worker = self._compute, self._costs, (dist.get_rank(), dist.get_world_size())
        if compute.micro_batch_size is not None:
            return Slicer(self.chains, costs.lengths, None, compute.micro_batch_size, *worker)
        memory = engine.get_activation_memory() if compute.device == "cuda" else _CPU_ACTIVATION_BYTES
        budget = max(1, memory // (costs.activation_count * compute.dtype.itemsize))
        if compute.device != "cuda" and costs.lengths.any():
            budget = min(budget, _MAX_CPU_POSITIONS)
        return Slicer(self.chains, costs.lengths, costs.overheads, budget, *worker)
