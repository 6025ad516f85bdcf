"""Chains of rows in which each history extends the one before: a user's rows, until the window slides."""

import numpy as np
import torch
from torch import Tensor

from vrec.tensors import PAD, Tensors, row_count


def chains(histories: Tensor) -> Tensor:
    """A number for each row [rows], which it shares with the rows of its chain. It needs no user ids."""
    left_aligned = histories.gather(1, (histories == PAD).to(torch.uint8).argsort(dim=1, stable=True)).numpy()
    order = np.lexsort(left_aligned.T[::-1])  # a history comes just before those that extend it
    ordered = left_aligned[order]
    same = ordered[1:] == ordered[:-1]
    families = np.r_[0, (~(same | (ordered[:-1] == PAD)).all(1)).cumsum()]
    # Many users open alike. The n-th copy of a history joins the n-th chain, so chains stay short.
    places = np.arange(len(order))
    copies = places - np.maximum.accumulate(np.where(np.r_[False, same.all(1)], 0, places))
    _, numbers = np.unique(families * len(order) + copies, return_inverse=True)
    return torch.from_numpy(numbers[order.argsort()])


def sharing_order(chain_numbers: Tensor, lengths: Tensor) -> Tensor:
    """An order of rows that keeps each chain together, shortest row first, beside chains of like length."""
    longest = torch.zeros(int(chain_numbers.max()) + 1, dtype=lengths.dtype).scatter_reduce(
        0, chain_numbers, lengths, "amax"
    )
    return torch.from_numpy(
        np.lexsort((lengths.numpy(), chain_numbers.numpy(), longest[chain_numbers].numpy()))
    )


def inference_order(rows: Tensors) -> Tensor:
    """Where the order of rows is free, the one whose batches share the most and need the least padding."""
    if "history" not in rows:
        return torch.arange(row_count(rows))
    return sharing_order(chains(rows["history"]), (rows["history"] != PAD).sum(1))
