"""The study's driver deduplicates its trials' stages, since an object store has no locks."""

import asyncio
import time
from dataclasses import dataclass, field
from enum import Enum, auto


class LockOutcome(Enum):
    ACQUIRED = auto()
    ACQUIRED_AND_DONE = auto()  # This study has finished the stage before.
    DEFERRED = auto()  # The trial must exit, so that a runnable trial can use its resources.
    INTERRUPTED = auto()


@dataclass(frozen=True)
class LockState:
    locked_keys: set[str] = field(default_factory=set)
    wait_seconds: dict[str, float] = field(default_factory=dict)  # By the id of each blocked trial.
    training_count: int = 0  # Trials that hold the lock of a training stage.


class Claims:
    """An actor that lets one trial at a time work on a stage's key."""

    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._owner_ids: dict[str, str] = {}
        self._done_keys: set[str] = set()
        self._training_ids: set[str] = set()
        self._wait_start_times: dict[str, float] = {}
        self._deferred_ids: set[str] = set()
        self._is_interrupted = False

    async def acquire(self, key: str, trial_id: str, *, is_training: bool) -> LockOutcome:
        """Wait until `key` is free, the trial is deferred or the study is interrupted."""
        async with self._changed:
            self._wait_start_times[trial_id] = time.monotonic()
            await self._changed.wait_for(
                lambda: key not in self._owner_ids or trial_id in self._deferred_ids or self._is_interrupted
            )
            del self._wait_start_times[trial_id]
            if self._is_interrupted:
                return LockOutcome.INTERRUPTED
            if trial_id in self._deferred_ids:
                return LockOutcome.DEFERRED
            self._owner_ids[key] = trial_id
            if is_training:
                self._training_ids.add(trial_id)
            return LockOutcome.ACQUIRED_AND_DONE if key in self._done_keys else LockOutcome.ACQUIRED

    async def release(self, trial_id: str, *, done: bool) -> None:
        async with self._changed:
            self._training_ids.discard(trial_id)
            for key in [key for key, owner_id in self._owner_ids.items() if owner_id == trial_id]:
                del self._owner_ids[key]
                if done:
                    self._done_keys.add(key)
            self._changed.notify_all()

    async def defer(self, trial_id: str) -> bool:
        """Make the trial's pending `acquire` return `DEFERRED`. Returns False if it has none."""
        async with self._changed:
            if trial_id in self._wait_start_times:
                self._deferred_ids.add(trial_id)
                self._changed.notify_all()
            return trial_id in self._deferred_ids

    async def interrupt(self) -> None:
        async with self._changed:
            self._is_interrupted = True
            self._changed.notify_all()

    async def wait_until_interrupted(self) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._is_interrupted)

    async def get_state(self) -> LockState:
        now = time.monotonic()
        wait_seconds = {trial_id: now - start for trial_id, start in self._wait_start_times.items()}
        return LockState(set(self._owner_ids), wait_seconds, len(self._training_ids))
