"""Splitting an inference batch so that it fits a GPU's free memory."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

_USABLE_FRACTION = 0.6  # the rest covers the error of an estimate, and fragmentation

logger = logging.getLogger(__name__)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on the CUDA `device`."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def run_within_memory[Result](
    function: Callable[[slice], Result], row_bytes: Tensor, device: torch.device
) -> list[Result]:
    """Return `function` of consecutive slices that cover all rows: one slice, if the rows fit.

    A slice that runs out of memory despite the estimate `row_bytes` [rows] is halved and run again.
    """
    chunk_lengths = [len(row_bytes)]
    if device.type == "cuda" and row_bytes.any():
        chunks = (row_bytes.cumsum(0) - row_bytes) // max(1, int(_USABLE_FRACTION * get_free_memory(device)))
        chunk_lengths = chunks.unique_consecutive(return_counts=True)[1].tolist()
    start, results = 0, []
    for length in chunk_lengths:
        results += _run_or_halve(function, start, start + length)
        start += length
    return results


def _run_or_halve[Result](function: Callable[[slice], Result], start: int, stop: int) -> list[Result]:
    try:
        return [function(slice(start, stop))]
    except torch.OutOfMemoryError:
        if stop - start == 1:
            raise
    # Outside the handler, where the traceback no longer holds the failed pass's tensors.
    logger.warning("A batch of %d rows ran out of GPU memory, and is repeated in two halves.", stop - start)
    middle = (start + stop) // 2
    return _run_or_halve(function, start, middle) + _run_or_halve(function, middle, stop)
