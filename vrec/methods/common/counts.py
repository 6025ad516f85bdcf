"""Histories and item-to-item counts as sparse matrices."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vrec.tensors import PAD, Tensors

_PARTS = ("data", "indices", "indptr")


def decayed(histories: Tensor, decay: float, item_count: int) -> sparse.csr_array:
    """[rows, items]: each history's items, weighted by decay^(places from its end)."""
    items = histories.cpu().numpy()
    weights = decay ** np.arange(items.shape[1])[::-1]
    rows, columns = np.nonzero((items != PAD) & (weights > 0))
    return sparse.csr_array((weights[columns], (rows, items[rows, columns])), shape=(len(items), item_count))


def damped(counts: sparse.sparray, shrinkage: float, power: float = 0.5) -> sparse.csr_array:
    """Each line divided by (its sum + shrinkage)^power."""
    return (sparse.diags_array((counts.sum(1) + shrinkage) ** -power) @ counts).tocsr()


def packed(matrix: sparse.csr_array, prefix: str = "") -> Tensors:
    return {prefix + part: torch.from_numpy(getattr(matrix, part)) for part in _PARTS}


def unpacked(tensors: Tensors, columns: int, prefix: str = "") -> sparse.csr_array:
    data, indices, starts = (tensors[prefix + part].numpy() for part in _PARTS)
    return sparse.csr_array((data, indices, starts), shape=(len(starts) - 1, columns))
