"""The channel on which workers receive tasks and send events to the driver."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray

_MAX_PENDING_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Progress:
    """The count of rows or optimizer steps that are done."""

    done: int
    total: int


@dataclass(frozen=True)
class TaskStatus:
    """The current task's state. Unlike events, it is repeated, so an interrupted poll cannot lose it."""

    is_started: bool
    results: dict[int, bytes]  # By rank, for the workers that have finished.


class Mailbox:
    """An actor. Tasks, events and results pass through it pickled, so that it never imports torch."""

    def __init__(self) -> None:
        self._changed = asyncio.Condition()
        self._task = b""
        self._task_number = 0
        self._events: list[bytes] = []
        self._results: dict[int, bytes] = {}
        self._is_started = False
        self._decision = 0

    async def submit_task(self, task: bytes) -> None:
        """Make `task` the current one."""
        async with self._changed:
            self._task, self._events, self._results = task, [], {}
            self._task_number += 1
            self._is_started = False
            self._decision = 0
            self._changed.notify_all()

    async def cancel_task(self, decision: int) -> bool:
        """Make `put_event` return the non-zero `decision`. Returns whether a worker has the task."""
        async with self._changed:
            self._decision = decision
            self._changed.notify_all()
            return self._is_started

    async def get_next_task(self, previous_number: int) -> tuple[int, bytes]:
        """Wait until the task number exceeds `previous_number`, and return it with the task."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._task_number > previous_number)
            self._is_started = True
            return self._task_number, self._task

    async def put_event(self, event: bytes) -> int:
        """Queue `event`, blocking while the queue is full. Returns 0, or the argument of `cancel_task`."""
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._decision or sum(map(len, self._events)) < _MAX_PENDING_BYTES
            )
            if not self._decision:
                self._events.append(event)
                self._changed.notify_all()
            return self._decision

    async def put_result(self, rank: int, result: bytes) -> None:
        async with self._changed:
            self._results[rank] = result
            self._changed.notify_all()

    async def get_events(self, worker_count: int, timeout_seconds: float) -> tuple[list[bytes], TaskStatus]:
        """Wait for an event, for `worker_count` results or for the timeout. Returns the queued events."""
        async with self._changed:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._changed.wait_for(lambda: self._events or len(self._results) == worker_count)
            events, self._events = self._events, []
            self._changed.notify_all()
            return events, TaskStatus(self._is_started, dict(self._results))


def open_mailbox() -> Any:
    """Start a mailbox on the caller's node. It exits when its last handle is deleted."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return _actor_class().options(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT").remote()


@cache
def _actor_class() -> Any:
    return ray.remote(Mailbox)
