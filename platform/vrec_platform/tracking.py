"""Writing a run to MLflow from a thread, so that an outage neither stops training nor loses a figure."""

import json
import queue
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tenacity
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from vrec.errors import VrecError
from vrec_platform.background import in_background
from vrec_platform.liveness import HEARTBEAT_SECONDS, this_process
from vrec_platform.mailbox import Progress
from vrec_platform.observer import Observer
from vrec_platform.overrides import flattened, format_value
from vrec_platform.records import Measurement, Record
from vrec_platform.registry import PRUNED_TAG, STAGE_TAG, Registry, StageLink, Status
from vrec_platform.runtime.waiting import WaitReporter

_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_SECONDS_FOR_LAST_WRITES = {"finished": 900, "failed": 60, "interrupted": 10}
_LONGEST_TAG = 5000


class Tracker(Observer):
    def __init__(self, registry: Registry, run_id: str) -> None:
        super().__init__()
        self.run_id, self._client = run_id, registry.client
        self._stages: list[str] = []
        self._logged: set[tuple[str, int, int]] = set()
        self._writes: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._writer = in_background(self._write_until_closed)

    def heard(self, stage: str, news: Progress | Measurement) -> None:
        if isinstance(news, Measurement):
            self._log_measurements(stage, [news])

    def finished(self, record: Record, *, reused: bool) -> None:
        self._log_measurements(record.name, record.history)  # all of it, for a reused or a resumed stage
        self.log_metrics(record.metrics)
        self._stages.append(record.name)
        link = StageLink(reused=reused, **record.model_dump(include=set(StageLink.model_fields)))
        self.set_tags(
            {STAGE_TAG + record.name: link.model_dump_json(), "vrec.stages": json.dumps(self._stages)}
        )

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        self._log_measurements(None, [Measurement(step=0, values=dict(metrics))])

    def log_params(self, values: Mapping[str, Any]) -> None:
        params = [Param(key, format_value(value)) for key, value in flattened(values).items()]
        self._writes.put(partial(self._client.log_batch, self.run_id, params=params))

    def set_tags(self, tags: Mapping[str, str]) -> None:
        self._writes.put(
            partial(self._client.log_batch, self.run_id, tags=[RunTag(*tag) for tag in tags.items()])
        )

    def log_file(self, name: str, contents: bytes) -> None:
        def upload() -> None:
            with tempfile.TemporaryDirectory() as folder:
                (Path(folder) / name).write_bytes(contents)
                self._client.log_artifacts(self.run_id, folder)

        self._writes.put(upload)

    def close(self, status: Status, error: str = "") -> None:
        """The status is written last, so a finished run has all its figures."""
        self.set_tags({"vrec.error": error[:_LONGEST_TAG]})
        self._writes.put(partial(self._client.set_terminated, self.run_id, _MLFLOW_STATUS[status]))
        self._writes.put(None)
        with WaitReporter(f"MLflow to accept the remaining writes of run {self.run_id}"):
            wait([self._writer], _SECONDS_FOR_LAST_WRITES[status])
        if status == "finished" and not (self._writer.done() and self._writer.exception() is None):
            reason = self._writer.exception() if self._writer.done() else "it does not answer"
            raise VrecError(
                f"MLflow did not take all of run {self.run_id}: {reason}. Every stage is stored, "
                "so the same command completes the record at once."
            )

    def _log_measurements(self, stage: str | None, measurements: list[Measurement]) -> None:
        metrics = [
            Metric(
                name if stage is None else f"{stage}/{name}",
                value,
                measurement.milliseconds,
                measurement.step,
            )
            for measurement in measurements
            for name, value in measurement.values.items()
        ]
        new = [
            metric for metric in metrics if (metric.key, metric.step, metric.timestamp) not in self._logged
        ]
        self._logged.update((metric.key, metric.step, metric.timestamp) for metric in new)
        if new:
            self._writes.put(partial(self._client.log_batch, self.run_id, metrics=new))

    def _write_until_closed(self) -> None:
        persistently = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass), wait=tenacity.wait_exponential(max=15)
        )
        heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
        while True:
            if time.monotonic() >= heartbeat_due:
                persistently(self._client.set_tag, self.run_id, "vrec.heartbeat", str(int(time.time())))
                heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
            try:
                write = self._writes.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                continue
            if write is None:
                return
            persistently(write)


def _may_pass(error: BaseException) -> bool:
    """An outage may; a refusal will not."""
    return not (
        isinstance(error, MlflowException)
        and 400 <= error.get_http_status_code() < 429
        and error.error_code != "BAD_REQUEST"
    )


@contextmanager
def tracked(
    registry: Registry,
    experiment: str,
    name: str,
    tags: Mapping[str, str],
    *,
    resume: tuple[str, ...] = ("interrupted", "failed"),
) -> Iterator[Tracker]:
    """Open a run, and end it with its true status.

    An earlier run with the same `vrec.identity` tag and a status in `resume` goes on under its own id.
    """
    with WaitReporter(f"MLflow at {registry.address} to open the run"), registry.lock():
        experiment_id = registry.experiment_id(experiment)
        earlier = registry.search(experiment, {"vrec.identity": tags["vrec.identity"]})
        run_id = next((run.id for run in earlier if run.status in resume), None)
        tags = {**tags, **this_process()}
        if run_id is None:
            run_id = registry.client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        else:
            registry.client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()])
            if PRUNED_TAG in next(run for run in earlier if run.id == run_id).tags:
                registry.client.delete_tag(run_id, PRUNED_TAG)
            registry.client.update_run(run_id, "RUNNING")
    tracker = Tracker(registry, run_id)
    try:
        yield tracker
    except Exception as error:
        tracker.close(
            "failed", str(error) if isinstance(error, VrecError) else f"{type(error).__name__}: {error}"
        )
        raise
    except BaseException:
        tracker.close("interrupted")
        raise
    tracker.close("finished")
