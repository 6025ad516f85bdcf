"""What runs in each Ray Train worker: a loop over the tasks that the driver submits."""

import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import ray
import torch
import torch.distributed as dist

from vrec.errors import SettingError, VrecError
from vrec.methods.interface import TrainStage
from vrec_platform.heap import release_memory
from vrec_platform.jobs import Job
from vrec_platform.mailbox import Progress
from vrec_platform.records import Measurement, Product
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.loop import Decision, Training, Validation

_SEND_INTERVAL_SECONDS = 0.5


class WorkerTask(Protocol):
    """A stage, as every worker runs it."""

    @property
    def job(self) -> Job[Any]: ...

    @property
    def memory_remedy(self) -> str:
        """A sentence that names the settings to change when memory runs out."""

    def run(self, rank: int, send_event: Callable[[Any], Decision]) -> Any:
        """Return this worker's result. `send_event` calls the driver's listener, and reports cancellation."""


@dataclass(frozen=True)
class TrainTask:
    job: Job[TrainStage]
    validation: Validation
    checkpoints: Checkpoints

    @property
    def memory_remedy(self) -> str:
        return (
            "Lower train.micro_batch_size and evaluation.batch_size, or set "
            "train.activation_checkpointing=true."
        )

    def run(self, rank: int, send_event: Callable[[Any], Decision]) -> Product | None:
        """Train the stage. Returns its product on rank 0, unless it was cancelled."""
        job, listener = self.job, _ProgressReporter(send_event)
        with job.compute.limit_threads_by_model_size():
            training = Training(
                job.stage, job.open_inputs(), job.compute, self.validation, self.checkpoints, listener
            )
        trained = training.run()
        if trained is None or rank != 0:
            return None
        output = job.store.put_tensors(trained.weights)
        return Product(files={"output": output}, report=trained.report, history=trained.history)


class _ProgressReporter:
    """The trainer's listener. It sends measurements at once, and progress twice a second."""

    def __init__(self, send_event: Callable[[Any], Decision]) -> None:
        self._send_event = send_event
        self._send_time = 0.0

    def __call__(self, done: int, total: int, measurements: list[Measurement]) -> Decision:
        if not measurements and time.monotonic() < self._send_time:
            return Decision.CONTINUE
        self._send_time = time.monotonic() + _SEND_INTERVAL_SECONDS
        return max(self._send_event(event) for event in (*measurements, Progress(done, total)))


def train_loop_per_worker(config: dict[str, Any]) -> None:
    mailbox, rank, task_number = config["mailbox"], dist.get_rank(), 0
    _select_device()
    while True:
        task_number, pickled_task = ray.get(mailbox.get_next_task.remote(task_number))
        result = _run_task(_load_task(pickled_task), rank, mailbox)
        ray.get(mailbox.put_result.remote(rank, pickle.dumps(result)))
        release_memory()


def _select_device() -> None:
    """Make Ray's GPU the current device, and the one that DeepSpeed takes from LOCAL_RANK.

    Ray Train orders CUDA_VISIBLE_DEVICES as text ("10" before "2"), and local ranks by number.
    """
    from ray.train.torch import get_device

    device = get_device()
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device)


def _load_task(pickled_task: bytes) -> WorkerTask:
    try:
        return pickle.loads(pickled_task)
    except Exception as error:
        raise VrecError(
            f"A worker cannot load the stage ({type(error).__name__}: {error}). Install the stage's module "
            "and its dependencies on every node."
        ) from error


def _run_task(task: WorkerTask, rank: int, mailbox: Any) -> Any:
    try:
        return task.run(rank, partial(_send_event, mailbox))
    except torch.OutOfMemoryError:
        name = task.job.stage.name
        raise SettingError(f"Stage {name} ran out of GPU memory. {task.memory_remedy}") from None


def _send_event(mailbox: Any, event: Any) -> Decision:
    return Decision(ray.get(mailbox.put_event.remote(pickle.dumps(event))))
