"""Index arithmetic on the host for segments of unequal length that are packed end to end."""

from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vrec.tensors import PAD


def get_starts(lengths: np.ndarray) -> np.ndarray:
    """Return the packed index at which each segment begins: [2, 0, 3] gives [0, 2, 2]."""
    return lengths.cumsum() - lengths


def get_segment_indices(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's segment and its offset in it: [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    segments = np.repeat(np.arange(len(lengths)), lengths)
    return segments, np.arange(len(segments)) - np.repeat(get_starts(lengths), lengths)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges packed: `starts` [5, 1] and `lengths` [2, 3] give [5, 6, 1, 2, 3]."""
    return np.arange(lengths.sum()) + np.repeat(starts - get_starts(lengths), lengths)


def pad_packed(values: np.ndarray, lengths: np.ndarray, fill: float, width: int | None = None) -> np.ndarray:
    """Return a matrix with one segment in each row, followed by `fill` up to `width` or the longest."""
    matrix = np.full((len(lengths), width or lengths.max()), fill, values.dtype)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = values
    return matrix


def left_align(matrix: np.ndarray) -> np.ndarray:
    """Move the values of each row in front of its PAD entries, and drop the columns that are all PAD."""
    is_value = matrix != PAD
    return pad_packed(matrix[is_value], is_value.sum(1), PAD)


def select_segment_top_k(values: np.ndarray, segments: np.ndarray, k: int) -> np.ndarray:
    """Return the ascending indices of the `k` largest finite `values` in each of the sorted `segments`."""
    lengths = np.bincount(segments)
    if lengths.max(initial=0) <= k:
        return np.arange(len(values))
    columns = pad_packed(-values, lengths, np.inf).argpartition(k - 1)[:, :k]
    columns.sort()
    return (get_starts(lengths)[:, None] + columns)[columns < lengths[:, None]]


def pad_sequences(sequences: list[list[int]]) -> Tensor:
    """Return the `sequences` as the rows of one int32 matrix, each followed by PAD."""
    lengths = np.fromiter(map(len, sequences), np.int64)
    return torch.from_numpy(pad_packed(np.fromiter(chain(*sequences), np.int32), lengths, PAD))


def concatenate_padded(matrices: list[Tensor]) -> Tensor:
    """Return several results of `pad_sequences` as one matrix."""
    width = max(matrix.shape[1] for matrix in matrices)
    return torch.cat([F.pad(matrix, (0, width - matrix.shape[1]), value=PAD) for matrix in matrices])
