"""The order in which a fixed list of trials starts, so that no resource idles while a trial could use it."""

import time
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import ray
from ray.tune.search import Searcher

from vrec_platform.study.claims import LockState
from vrec_platform.study.design import Trial

_POLL_INTERVAL_SECONDS = 1.0
_MIN_BLOCKED_SECONDS = 5.0  # Restarting a trial costs more than a shorter wait.


@dataclass(frozen=True)
class QueuedTrial:
    trial: Trial
    sharers: int  # The count of runs among which it divides the CPUs.
    cluster_fraction: Fraction
    computed_stages: tuple[str, ...] = ()  # Computed before it was deferred.
    blocking_key: str | None = None


class TrialQueue(Searcher):
    """Suggests the first trial that fits beside the running ones and is not blocked on another's stage.

    A running trial that is blocked is deferred if a queued trial could replace it. The replacement reuses its
    actor and workers, and the deferred trial resumes once the stage is unlocked.
    """

    def __init__(self, trials: list[QueuedTrial], claims: Any, max_running_count: int) -> None:
        super().__init__(metric="score", mode="max")
        self._claims, self._max_running_count = claims, max_running_count
        self._pending = dict(enumerate(trials))
        self._running: dict[str, tuple[int, QueuedTrial]] = {}
        self._deferred_ids: set[str] = set()
        self._locks, self._poll_time = LockState(), 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for a restore, which a study does from MLflow instead.

    def suggest(self, trial_id: str) -> Any:
        if not self._pending:
            return None if self._deferred_ids else Searcher.FINISHED
        if not self._running or time.monotonic() >= self._poll_time:
            self._locks = ray.get(self._claims.get_state.remote())
            self._poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        index = self._find_startable([queued for _, queued in self._running.values()], count=1)
        if index is None:
            self._defer_blocked_trials()
            return None
        queued = self._pending.pop(index)
        self._running[trial_id] = index, queued
        return {
            "trial": queued.trial.model_dump_json(),
            "sharers": queued.sharers,
            "computed_stages": queued.computed_stages,
        }

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        index, queued = self._running.pop(trial_id)
        self._deferred_ids.discard(trial_id)
        self._poll_time = 0.0
        if result and "blocking_key" in result:
            self._pending[index] = replace(
                queued, blocking_key=result["blocking_key"], computed_stages=tuple(result["computed_stages"])
            )

    def _find_startable(self, running: list[QueuedTrial], count: int) -> int | None:
        """Start runnable trials in order beside `running`, and return the index of the `count`-th, if any."""
        if len(running) + count > self._max_running_count:
            return None
        free_fraction = 1 - sum(queued.cluster_fraction for queued in running)
        for index, queued in sorted(self._pending.items()):
            if (
                queued.cluster_fraction <= free_fraction
                and queued.blocking_key not in self._locks.locked_keys
            ):
                free_fraction -= queued.cluster_fraction
                count -= 1
                if not count:
                    return index
        return None

    def _defer_blocked_trials(self) -> None:
        for trial_id, seconds in self._locks.wait_seconds.items():
            if seconds < _MIN_BLOCKED_SECONDS or trial_id in self._deferred_ids:
                continue
            leaving_ids = {trial_id, *self._deferred_ids}
            staying = [queued for other, (_, queued) in self._running.items() if other not in leaving_ids]
            has_replacement = self._find_startable(staying, len(leaving_ids)) is not None
            if trial_id in self._running and has_replacement and ray.get(self._claims.defer.remote(trial_id)):
                self._deferred_ids.add(trial_id)
