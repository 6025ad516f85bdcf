"""Replaying a function of named tensors as CUDA graphs, one for each set of padded shapes."""

import gc
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from vrec.model.batch import Shapes, copy_padded
from vrec.tensors import Tensors

_RELATIVE_TOLERANCE = 0.05  # fused bf16 kernels differ from eager ones by about 0.01

type Function = Callable[[Tensors], Tensors]

logger = logging.getLogger(__name__)


class MismatchError(RuntimeError):
    """A compiled or captured pass disagrees with the eager pass."""


def require_close(expected: Tensors, actual: Tensors) -> None:
    """Raise `MismatchError` if a tensor differs by more than rounding. `expected` is overwritten."""
    for name, reference in expected.items():
        norm = float(torch.linalg.vector_norm(reference))
        error = float(torch.linalg.vector_norm(reference.sub_(actual[name])))
        if math.isfinite(norm) and not error <= _RELATIVE_TOLERANCE * norm:
            raise MismatchError(f"{name} differs from the eager result by {error:.3g}, of norm {norm:.3g}")


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors
    size: int


class GraphRunner:
    """Pads a function's inputs with zeros, and runs it as a CUDA graph where the device can capture one.

    The graphs share one memory pool, so outputs are valid only until the next call. The function must be
    repeatable: it also runs during warm-up and for the check against the eager pass.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[tuple[tuple[int, ...], ...], _Graph] = {}
        self._is_checked = False
        self.failure: str | None = None if device.type == "cuda" else f"the device is {device.type}"

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def run(self, function: Function, tensors: Tensors, shapes: Shapes, size: int) -> Tensors:
        """Return `function` of `tensors` after padding them to `shapes`.

        Args:
            size: Orders calls by the memory that they need, such as their number of tokens.
        """
        key = tuple(shapes.values())
        if graph := self._graphs.get(key):
            for name, tensor in tensors.items():
                copy_padded(tensor, graph.inputs[name])
            graph.graph.replay()
            return graph.outputs

        inputs = {
            name: copy_padded(tensor, torch.empty(shapes[name], dtype=tensor.dtype, device=self._device))
            for name, tensor in tensors.items()
        }
        if self.failure is None:
            try:
                self._graphs[key] = graph = self._capture_and_run(function, inputs, size)
                return graph.outputs
            except RuntimeError as error:
                self.clear()
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self.failure = f"{type(error).__name__}: {error}"
                logger.warning("Passes run without CUDA graphs, because capture failed. %s", self.failure)
        return function(inputs)

    def clear(self) -> None:
        """Free the graphs and their memory pool."""
        self._graphs.clear()

    def _capture_and_run(self, function: Function, inputs: Tensors, size: int) -> _Graph:
        if size <= max((graph.size for graph in self._graphs.values()), default=-1):
            try:
                graph = self._capture(function, inputs, size)
                graph.graph.replay()
                return graph
            except RuntimeError as error:
                logger.info("A capture without warm-up failed, and is repeated after one: %s", error)

        # The pool's blocks cannot hold a larger pass, and an eager pass cannot use them, so start a new pool.
        self.clear()
        stream = _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.random.fork_rng([self._device]), torch.cuda.stream(stream):
            outputs = function(inputs)
            expected = {} if self._is_checked else {name: tensor.clone() for name, tensor in outputs.items()}
            del outputs
        graph = self._capture(function, inputs, size)
        graph.graph.replay()
        require_close(expected, graph.outputs)
        torch.cuda.synchronize(self._device)  # `expected` belongs to the other stream
        self._is_checked = True
        return graph

    def _capture(self, function: Function, inputs: Tensors, size: int) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        # Only this thread's calls may invalidate the capture: NCCL's watchdog thread queries the device.
        capture = torch.cuda.graph(graph, pool, _get_capture_stream(self._device), "thread_local")
        with torch.compiler.set_stance("fail_on_recompile"), _pause_garbage_collection(), capture:
            return _Graph(graph, inputs, function(inputs), size)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph is a CUDA call that would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all captures: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
