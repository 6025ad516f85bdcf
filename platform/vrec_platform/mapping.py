"""Applying a model to many rows: collection, title embeddings and evaluation."""

import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from vrec.data.chains import inference_order
from vrec.errors import VrecError
from vrec.inference import ready_for_inference
from vrec.methods.interface import MapStage
from vrec.tensors import Tensors, moved, row_count, take
from vrec_platform import cluster
from vrec_platform.heap import release_memory
from vrec_platform.jobs import Job, Listener
from vrec_platform.mailbox import Progress
from vrec_platform.runtime.result_table import ResultTable
from vrec_platform.runtime.waiting import WaitReporter
from vrec_platform.train.crew import Crew
from vrec_platform.train.loop import Decision

_SEND_INTERVAL_SECONDS = 0.25
_MEMORY_REMEDY = "Lower evaluation.batch_size or decoding.beams."


@dataclass(frozen=True)
class BatchResult:
    row_indices: np.ndarray
    columns: dict[str, np.ndarray]
    seconds: float


@dataclass(frozen=True)
class MapTask:
    job: Job[MapStage]
    batch_size: int

    @property
    def memory_remedy(self) -> str:
        return _MEMORY_REMEDY

    def run(self, rank: int, send_event: Callable[[Any], Decision]) -> None:
        for results in self.predict_shard(rank):
            if send_event(results) != Decision.CONTINUE:
                return

    def predict_shard(self, rank: int) -> Iterator[list[BatchResult]]:
        """Build the model, and yield the results of worker `rank`'s batches a few times a second."""
        job = self.job
        inputs, device = job.open_inputs(), job.compute.claim_device()
        rows = job.stage.rows(inputs)
        # Assign complete batches round-robin, so batch composition does not depend on train.workers.
        batches = inference_order(rows).split(self.batch_size)[rank :: job.compute.workers]
        if not batches:
            return
        mapper = job.stage.mapper(inputs)
        ready_for_inference(mapper, device, job.compute.dtype)
        results, send_time = [], 0.0
        for batch in batches:
            start_time = time.perf_counter()
            with torch.inference_mode():
                outputs = moved(mapper(moved(take(rows, batch), device)), "cpu")
            columns = {name: column.numpy().copy() for name, column in outputs.items()}
            results.append(BatchResult(batch.numpy(), columns, time.perf_counter() - start_time))
            if time.monotonic() >= send_time or batch is batches[-1]:
                yield results
                results, send_time = [], time.monotonic() + _SEND_INTERVAL_SECONDS


def map_rows(job: Job[MapStage], batch_size: int, crew: Crew, listener: Listener) -> tuple[Tensors, float]:
    """Return the mapper's results for the stage's rows in order, and a worker's seconds per row.

    The workers of `crew` compute them, which keeps their GPUs, imports and compiled code. Ray Data does only
    if no worker is running and the run is on the embedded cluster's CPUs: on any other cluster, its
    autoscaler would launch nodes that the run did not request.
    """
    total_count = row_count(job.stage.rows(job.open_inputs()))
    task, table = MapTask(job, batch_size), ResultTable(total_count)
    done_count, total_seconds = 0, 0.0

    def write_results(results: list[BatchResult]) -> None:
        nonlocal done_count, total_seconds
        for result in results:
            if not table.is_written[result.row_indices[0]]:  # A restarted worker repeats its batches.
                table.write_rows(result.row_indices, result.columns)
                done_count += len(result.row_indices)
                total_seconds += result.seconds
        listener(Progress(done_count, total_count))

    if job.compute.device == "cpu" and cluster.is_embedded() and not crew.is_running:
        _map_with_ray_data(task, math.ceil(total_count / batch_size), write_results)
    else:
        crew.run_task(task, write_results)
    return table.get_tensors(), total_seconds / total_count


@contextmanager
def ray_data(remedy: str) -> Iterator[Any]:
    """Yield Ray Data without progress bars. Errors that the user can fix are raised as `VrecError`."""
    cluster.connect()
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    try:
        yield ray.data
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, VrecError):
            raise error.cause from None
        raise
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise VrecError(f"A worker kept dying, usually for lack of memory. {remedy}") from error


def _map_with_ray_data(
    task: MapTask, batch_count: int, write_results: Callable[[list[BatchResult]], None]
) -> None:
    compute = task.job.compute
    subject = f"Ray Data's next results in stage {task.job.stage.name}"
    with WaitReporter(subject) as reporter, ray_data(_MEMORY_REMEDY) as data:
        # One task for each worker builds the model once. Unlike actors, tasks find their imports done.
        ranks = data.from_blocks(
            [pa.table({"rank": [rank]}) for rank in range(min(compute.workers, batch_count))]
        )
        ranks.context.target_max_block_size = 1  # Otherwise a task buffers its results.
        outputs = ranks.map_batches(
            partial(_predict_pickled_shard, task),
            batch_size=1,
            num_cpus=cluster.worker_resources(compute, 1)["CPU"],
            max_retries=compute.restarts,
        )
        for block in outputs.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            reporter.reset()
            for pickled in block["results"].to_pylist():
                write_results(pickle.loads(pickled))


def _predict_pickled_shard(task: MapTask, batch: Any) -> Iterator[pa.Table]:
    for results in task.predict_shard(int(batch["rank"][0])):
        yield pa.table({"results": pa.array([pickle.dumps(results)], pa.large_binary())})
    release_memory()
