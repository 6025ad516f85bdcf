"""Measuring time, memory and arithmetic, on a CPU or a GPU."""

import gc
import itertools
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

type Work = Callable[[], object]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> Spread:
        return Spread(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        return f"{self.median:.3g} ({self.low:.3g} to {self.high:.3g})"


def seconds(work: Work, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def seconds_with_room(work: Work, device: torch.device) -> float:
    """Endless if it takes over half of a GPU's memory, where a batch of longer rows might not fit."""
    if device.type != "cuda":
        return seconds(work, device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        taken = seconds(work, device)
    except torch.OutOfMemoryError:
        return math.inf
    room = torch.cuda.get_device_properties(device).total_memory / 2
    return taken if torch.cuda.max_memory_allocated(device) <= room else math.inf


def tensor_bytes(work: Work, device: torch.device) -> tuple[int, int]:
    """The most that tensors took during `work`, and what they take after it, above what they took before."""
    gc.collect()
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        gc.collect()
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
        gc.collect()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    levels = list(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    return max(levels), levels[-1]


def operations(work: Work) -> int:
    """The floating-point operations of its matrix products, but for those in a CPU's fused attention."""
    packed = {torch.ops.mkldnn._linear_pointwise: lambda x, *_, out_shape: 2 * math.prod(x) * out_shape[-1]}
    with FlopCounterMode(display=False, custom_mapping=packed) as counter:
        work()
    return counter.get_total_flops()


def in_a_new_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """There, nothing earlier counts towards its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *arguments).result()


def matrix_product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The most FLOP/s that a large product reaches here."""
    size = 8192 if device.type == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / min(seconds(lambda: left @ right.T, device) for _ in range(8))
