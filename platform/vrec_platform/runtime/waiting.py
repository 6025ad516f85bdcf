"""Messages for the user from any process, such as what a long wait is waiting for."""

import logging
import threading
import time
from datetime import timedelta
from typing import Self

NOTICE_LOG = logging.Logger("notices")
"""Its warnings reach the console during a run, and standard error at other times."""
NOTICE_PREFIX = "[vrec] "
"""Marks the lines of a Ray worker's output that the driver passes to `NOTICE_LOG`."""
REPORT_INTERVAL_SECONDS = 60.0


class WaitReporter:
    """A context manager that logs "Waiting for `subject`" each minute until it exits or is reset."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self._exited = threading.Event()
        self.reset()

    def __enter__(self) -> Self:
        threading.Thread(target=self._report_until_exit, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exited.set()

    def reset(self, subject: str | None = None) -> None:
        """Restart the timer, because the operation made progress."""
        self.subject = subject or self.subject
        self._start_time = time.monotonic()
        self._report_time = self._start_time + REPORT_INTERVAL_SECONDS

    def _report_until_exit(self) -> None:
        while not self._exited.wait(self._report_time - time.monotonic()):
            now = time.monotonic()
            if now >= self._report_time:
                self._report_time = now + REPORT_INTERVAL_SECONDS
                elapsed = timedelta(seconds=round(now - self._start_time))
                NOTICE_LOG.warning("Waiting for %s (%s so far).", self.subject, elapsed)
