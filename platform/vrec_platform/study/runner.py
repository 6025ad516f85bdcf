"""A trial as Ray Tune runs it: a pipeline in an actor, whose training workers serve trial after trial."""

import logging
import math
import os
import queue
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune

from vrec.methods.interface import TrainStage
from vrec.settings import merged
from vrec_platform.background import in_background
from vrec_platform.mailbox import Progress
from vrec_platform.observer import Observer
from vrec_platform.pipeline import Pipeline
from vrec_platform.planning import planned
from vrec_platform.recording import carry_out
from vrec_platform.records import Measurement
from vrec_platform.registry import Registry
from vrec_platform.runtime.waiting import NOTICE_LOG, NOTICE_PREFIX, WaitReporter
from vrec_platform.steps import Step
from vrec_platform.study.claims import LockOutcome
from vrec_platform.study.design import Trial
from vrec_platform.study.ledger import Ledger
from vrec_platform.tracking import tracked
from vrec_platform.train.crew import Crew, RunStopped

_STOP_TIMEOUT_SECONDS = 45
_INTERRUPTED_STEP_SECONDS = 0.5


@dataclass(frozen=True)
class Orders:
    """What all the trials of one Tune run share."""

    ledger: Ledger
    claims: Any
    sharers: int  # the most trials at a time
    test: bool
    force: tuple[str, ...]
    unshared: tuple[str, ...]
    folder: Path  # the driver's working directory and variables, from which relative names are meant
    environment: dict[str, str] = field(repr=False)  # it may hold credentials


class _Deferred(RunStopped):
    """The trial yields its resources while another trial computes `step`."""

    def __init__(self, step: Step, computed_stages: set[str]) -> None:
        super().__init__()
        self.result = {
            "score": math.nan,
            "blocking_key": step.progress_key,
            "blocking_stage": step.name,
            "computed_stages": sorted(computed_stages),
        }


class _EpochReporter(Observer):
    """Hands each validation of the last stage to Tune, and waits to hear whether the trial goes on."""

    def __init__(self, metric: str, check_cancelled: Callable[[], None]) -> None:
        super().__init__()
        self.results: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self.verdicts: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.stage: TrainStage | None = None
        self.run_id = ""
        self._metric, self._check_cancelled = metric, check_cancelled

    def heard(self, stage: str, news: Progress | Measurement) -> None:
        prunable = self.stage is not None and stage == self.stage.name
        if prunable and isinstance(news, Measurement) and self._metric in news.values:
            assert self.stage is not None
            if (
                news.values["epoch"] < self.stage.schedule.epochs
            ):  # stopping after the last would save nothing
                self.results.put(
                    {"score": news.values[self._metric], "epoch": news.values["epoch"], "run_id": self.run_id}
                )
                self.verdicts.get()
                self._check_cancelled()


class TrialRunner(tune.Trainable):
    def setup(self, config: dict[str, Any], orders: Orders) -> None:  # type: ignore[override]
        self._orders, self._crew = orders, Crew(self._check_cancelled)
        self._work: Future[dict[str, Any]] | None = None
        self._is_stopped = False
        self._interruption = orders.claims.wait_until_interrupted.remote()
        self._notice_handler = logging.StreamHandler(sys.stderr)
        NOTICE_LOG.addHandler(self._notice_handler)
        os.environ.update(orders.environment)

    def step(self) -> dict[str, Any]:
        """The next epoch's score, or the final one."""
        if self._work is None:
            self._start_trial(Trial.model_validate_json(self.config["trial"]))
        else:
            self._reporter.verdicts.put(None)
        assert self._work is not None
        if not self._work.done() and (epoch := self._reporter.results.get()) is not None:
            return epoch
        error = self._work.exception()
        if isinstance(error, _Deferred):
            return error.result | {"done": True}
        if isinstance(error, KeyboardInterrupt):  # Stay unfinished, or Tune would start the next trial.
            time.sleep(_INTERRUPTED_STEP_SECONDS)
            return {"score": math.nan}
        if error is not None:
            self._crew.dismiss()  # Tune discards the actor of a failed trial
        return self._work.result() | {"done": True}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Stop the current trial if it was pruned. Returns whether the actor is free for another."""
        work, self._work = self._work, None
        if work is None:
            return True
        self._is_stopped = True
        self._reporter.verdicts.put(None)
        return bool(wait([work], _STOP_TIMEOUT_SECONDS).done)

    def cleanup(self) -> None:
        self.reset_config({})
        self._crew.dismiss()

    def _start_trial(self, trial: Trial) -> None:
        os.chdir(self._orders.folder)
        self._is_stopped = False
        self._notice_handler.setFormatter(
            logging.Formatter(NOTICE_PREFIX + "%(trial)s: %(message)s", defaults={"trial": trial.name})
        )
        reporter = _EpochReporter(self._orders.ledger.design.settings.metric, self._check_cancelled)
        self._reporter = reporter
        self._work = in_background(partial(self._run, trial))
        self._work.add_done_callback(lambda _: reporter.results.put(None))

    def _check_cancelled(self) -> None:
        if self._is_stopped:
            raise RunStopped  # It leaves the run interrupted; the driver knows whether that was a pruning.
        if ray.wait([self._interruption], timeout=0)[0]:
            raise KeyboardInterrupt

    def _run(self, trial: Trial) -> dict[str, Any]:
        self._check_cancelled()
        ledger, registry = self._orders.ledger, Registry()
        design, resumable = ledger.design, ("interrupted", "failed", "finished", "pruned")
        self._crew.sharers = self.config.get("sharers", self._orders.sharers)
        with tracked(
            registry, design.settings.experiment, trial.name, ledger.tags(trial), resume=resumable
        ) as tracker:
            # A resumed trial keeps what was left open at its start, such as its number of threads.
            earlier = registry.get(tracker.run_id)
            values = earlier.config if earlier.params else design.values(trial)
            pipeline = planned(
                merged(values, {"evaluation": {"test": self._orders.test}}), sharers=self._crew.sharers
            )
            self._crew.dismiss_unless_reusable(pipeline.config.run.train)  # Other trials may need the rest.
            pipeline.crew, stages = self._crew, pipeline.method_stages()
            pipeline.computed.update(self.config.get("computed_stages", ()))
            last = next((stage for stage in reversed(stages) if isinstance(stage, TrainStage)), stages[-1])
            self._reporter.run_id = tracker.run_id
            self._reporter.stage = last if isinstance(last, TrainStage) else None
            tracker.set_tags({"vrec.last_stage": last.name})
            carry_out(pipeline, tracker, self._reporter, partial(self._claim, self.trial_id, pipeline))
        score = pipeline.records["evaluate_valid"].metrics[design.settings.metric]
        return {"score": score, "run_id": tracker.run_id}

    @contextmanager
    def _claim(self, trial_id: str, pipeline: Pipeline, step: Step) -> Iterator[bool]:
        orders, done = self._orders, False
        self._check_cancelled()
        is_training = any(
            isinstance(stage, TrainStage) and stage.name == step.name for stage in pipeline.method_stages()
        )
        with WaitReporter(f"another trial to finish stage {step.name}"):
            outcome = ray.get(
                orders.claims.acquire.remote(step.progress_key, trial_id, is_training=is_training)
            )
        if outcome is LockOutcome.INTERRUPTED:
            raise KeyboardInterrupt
        if outcome is LockOutcome.DEFERRED:
            raise _Deferred(step, pipeline.computed)
        is_forced = step.name in orders.unshared or (
            outcome is LockOutcome.ACQUIRED and step.name in orders.force
        )
        try:
            yield is_forced and step.name not in pipeline.computed
            done = True
        finally:
            ray.get(orders.claims.release.remote(trial_id, done=done))
