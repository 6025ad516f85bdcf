"""Ray Train workers that run one stage after another, because starting them takes many seconds."""

import pickle
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle

from vrec.errors import VrecError
from vrec_platform import cluster
from vrec_platform.background import in_background
from vrec_platform.compute import ComputeSettings
from vrec_platform.mailbox import TaskStatus, open_mailbox
from vrec_platform.runtime.waiting import NOTICE_LOG, WaitReporter
from vrec_platform.store import Store
from vrec_platform.train.loop import Decision
from vrec_platform.train.worker import TrainTask, WorkerTask, train_loop_per_worker

if TYPE_CHECKING:
    from vrec_platform.runtime.ray_compat import KillableTrainer

_POLL_INTERVAL_SECONDS = 1.0
_STOP_TIMEOUT_SECONDS = 10


class RunStopped(BaseException):
    """Stops a run, such as a pruned trial. Unlike `KeyboardInterrupt`, it waits for no checkpoint."""


class Crew:
    """Workers start with the first task, and hold their resources until `dismiss`.

    Args:
        check_cancelled: Called at least once a second during a task. It cancels the task by raising.
    """

    def __init__(self, check_cancelled: Callable[[], None] = lambda: None) -> None:
        self.sharers = 1  # The count of runs that share the cluster.
        self._check_cancelled = check_cancelled
        self._group: _WorkerGroup | None = None

    @property
    def is_running(self) -> bool:
        return self._group is not None and not self._group.fit.done()

    def start(self, compute: ComputeSettings, store: Store) -> None:
        """Request workers for `compute` without waiting for them, unless they are running already."""
        cluster.connect()
        self.dismiss_unless_reusable(compute)
        if self._group is None:
            self._group = _WorkerGroup(compute, cluster.worker_resources(compute, self.sharers), store)

    def run_task(self, task: WorkerTask, listener: Callable[[Any], None]) -> Any:
        """Run `task` on every worker and return rank 0's result. If a worker dies, run it again."""
        from vrec_platform.runtime.ray_compat import get_worker_errors, is_process_failure

        job = task.job
        for _ in range(job.compute.restarts + 1):
            self.start(job.compute, job.store)
            assert self._group is not None
            results = self._run_once(self._group, task, listener)
            if results is not None:
                return pickle.loads(results[0])
            failure = self._group.fit.exception()
            assert failure is not None, "the workers' loop returned"
            if not is_process_failure(failure):  # When a worker dies, its peers' errors are a consequence.
                errors = get_worker_errors(failure)
                raise next((error for error in errors if isinstance(error, VrecError)), failure) from None
            NOTICE_LOG.warning("Stage %s lost a worker. The log has Ray's error.", job.stage.name)
        raise VrecError(
            f"Stage {job.stage.name} lost a worker {job.compute.restarts + 1} times. The usual cause is too "
            f"little memory. {task.memory_remedy} The same command resumes from the last checkpoint."
        ) from failure

    def dismiss_unless_reusable(self, compute: ComputeSettings) -> None:
        """Dismiss the workers, unless they hold exactly the resources that `compute` needs."""
        if self._group is not None:
            required = (compute.workers, cluster.worker_resources(compute, self.sharers))
            if not self.is_running or required != (self._group.worker_count, self._group.resources):
                self.dismiss()

    def dismiss(self) -> None:
        """Return once the workers' resources are free."""
        if self._group is not None:
            group, self._group = self._group, None
            group.kill()

    def _run_once(
        self, group: _WorkerGroup, task: WorkerTask, listener: Callable[[Any], None]
    ) -> dict[int, bytes] | None:
        """Return the workers' pickled results, or None if the group failed."""
        name, pickled_task = task.job.stage.name, cloudpickle.dumps(task)
        try:
            ray.get(group.mailbox.submit_task.remote(pickled_task))
            with WaitReporter(f"{group.describe()} to start stage {name}") as reporter:
                is_started = False
                while not group.fit.done():
                    self._check_cancelled()
                    events, status = group.poll()
                    if events or status.is_started != is_started:
                        is_started = status.is_started
                        reporter.reset(_describe_task_wait(task))
                    for event in events:
                        listener(pickle.loads(event))
                    if len(status.results) == group.worker_count:
                        return status.results
            return None
        except BaseException as error:
            needs_checkpoint = isinstance(task, TrainTask) and not isinstance(error, RunStopped)
            group.cancel_task(name, needs_checkpoint=needs_checkpoint)
            raise


class _WorkerGroup:
    """One call of the trainer's `fit`, in a thread."""

    def __init__(self, compute: ComputeSettings, resources: dict[str, float], store: Store) -> None:
        self.worker_count, self.resources = compute.workers, resources
        self.mailbox = open_mailbox()
        directory = tempfile.TemporaryDirectory(prefix="vrec-")
        self._trainer = self._create_trainer(compute, store, f"{directory.name}/rendezvous")
        self.fit: Future[None] = in_background(partial(self._fit, store, directory))

    def describe(self) -> str:
        each = " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items() if amount)
        return f"{self.worker_count} Ray Train worker(s) with {each} each"

    def poll(self) -> tuple[list[bytes], TaskStatus]:
        return ray.get(self.mailbox.get_events.remote(self.worker_count, _POLL_INTERVAL_SECONDS))

    def cancel_task(self, stage_name: str, *, needs_checkpoint: bool) -> None:
        """Return once the workers are idle or dead. A checkpoint has no timeout, but Ctrl-C abandons it."""
        decision = Decision.CHECKPOINT_AND_STOP if needs_checkpoint else Decision.STOP
        is_idle = False
        try:
            if not ray.get(self.mailbox.cancel_task.remote(int(decision))):
                return
            if needs_checkpoint:
                NOTICE_LOG.warning(
                    "Stopping once stage %s has written a checkpoint. Press Ctrl-C to stop without it.",
                    stage_name,
                )
            deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            with WaitReporter(f"the checkpoint of stage {stage_name}"):
                while not (is_idle or self.fit.done()) and (needs_checkpoint or time.monotonic() < deadline):
                    is_idle = len(self.poll()[1].results) == self.worker_count
        except ray.exceptions.RayError:
            pass  # The signal may have reached Ray's processes too. The caller raises the original error.
        finally:
            if not is_idle:
                self.kill()

    def kill(self) -> None:
        """Kill the workers and remove their placement group. Idle workers have no state to save."""
        self._trainer.kill()
        wait([self.fit], _STOP_TIMEOUT_SECONDS)

    def _create_trainer(
        self, compute: ComputeSettings, store: Store, rendezvous_file: str
    ) -> KillableTrainer:
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

        from vrec_platform.runtime.ray_compat import KillableTrainer
        from vrec_platform.train.rendezvous import OneMachineConfig

        backend = "nccl" if compute.device == "cuda" else "gloo"
        is_private = cluster.is_private()
        backend_config: Any = OneMachineConfig(rendezvous_file, backend)
        if not is_private:
            from ray.train.torch import TorchConfig

            backend_config = TorchConfig(backend)
        return KillableTrainer(
            train_loop_per_worker,
            train_loop_config={"mailbox": self.mailbox},
            backend_config=backend_config,
            scaling_config=ScalingConfig(
                num_workers=self.worker_count,
                use_gpu=bool(self.resources["GPU"]),
                resources_per_worker=self.resources,
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=f"{store.root}/ray",  # Ray Train checks that every worker reaches this.
                storage_filesystem=store.filesystem,
                failure_config=FailureConfig(controller_failure_limit=0),  # The default retries forever.
            ),
            can_autoscale=not is_private,
        )

    def _fit(self, store: Store, directory: tempfile.TemporaryDirectory[str]) -> None:
        run_config = self._trainer.run_config
        try:
            with directory:
                self._trainer.fit()
        finally:
            with suppress(OSError):
                store.filesystem.delete_dir(f"{run_config.storage_path}/{run_config.name}")


def _describe_task_wait(task: WorkerTask) -> str:
    activity = (
        "loading, training, validating or saving" if isinstance(task, TrainTask) else "loading or computing"
    )
    return f"the workers of stage {task.job.stage.name}, which are {activity}"
