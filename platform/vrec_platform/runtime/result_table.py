"""Assembling a map stage's results in row order, without holding them in memory."""

import math
import os
import tempfile

import numpy as np
import torch

from vrec.tensors import Tensors
from vrec_platform.storage import translate_temporary_file_errors

_MAX_IN_MEMORY_BYTES = 16 * 2**20


class ResultTable:
    """Columns of `row_count` rows. A large column is memory-mapped from an unlinked temporary file."""

    def __init__(self, row_count: int) -> None:
        self._columns: dict[str, np.ndarray] = {}
        self.is_written = np.zeros(row_count, dtype=bool)

    def write_rows(self, row_indices: np.ndarray, batch: dict[str, np.ndarray]) -> None:
        """Write `batch` at `row_indices`. A retried task may write the same rows again."""
        for name, values in batch.items():
            if name not in self._columns:
                shape = (len(self.is_written), *values.shape[1:])
                self._columns[name] = _allocate_column(shape, values.dtype)
            self._columns[name][row_indices] = values
        self.is_written[row_indices] = True

    def get_tensors(self) -> Tensors:
        """Return the columns without copying them. Every row must have been written."""
        assert self.is_written.all(), f"{(~self.is_written).sum()} rows have no result"
        return {name: torch.from_numpy(column) for name, column in self._columns.items()}


def _allocate_column(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count <= _MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with translate_temporary_file_errors(), tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # Writing to a sparse mapping on a full disk raises SIGBUS.
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.memmap(file, dtype, "r+", shape=shape)
