"""What a person watching a run sees: one line for each stage and epoch, and a bar with the time left."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress as bars
from rich.console import Console

from vrec_platform.cluster import WORKER_LOG
from vrec_platform.mailbox import Progress
from vrec_platform.observer import Observer
from vrec_platform.records import Measurement, Record
from vrec_platform.runtime.waiting import NOTICE_LOG

_SECONDS_BETWEEN_PLAIN_LINES = 60


class ProgressDisplay(Observer):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console
        self.bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("left, at most:"),
            bars.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=300,
        )
        self._task = self.bar.add_task("starting", total=None)
        self._has_progress = False
        self._line_due = 0.0

    def started(self, stage: str) -> None:
        self.bar.remove_task(self._task)
        self._task = self.bar.add_task(stage, total=None)
        self._has_progress = False
        self._line_due = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES

    def heard(self, stage: str, news: Progress | Measurement) -> None:
        if isinstance(news, Progress):
            self._advance(stage, news)
        elif "epoch" in news.values:
            shown = [
                name for name in news.values if name.startswith(("valid/recall", "valid/ndcg", "valid/total"))
            ]
            figures = "  ".join(f"{name} {news.values[name]:.4f}" for name in shown)
            self.console.print(f"  {stage} epoch {news.values['epoch']:.0f}: {figures}", style="dim")

    def finished(self, record: Record, *, reused: bool) -> None:
        self.console.print(f"✓ {record.name:<17}{'reused' if reused else _duration(record.seconds)}")

    def _advance(self, stage: str, news: Progress) -> None:
        done = news.done
        if not self._has_progress:  # what a checkpoint had done says nothing of the speed
            self._has_progress = True
            self.bar.reset(self._task, total=news.total, completed=done)
        self.bar.update(self._task, completed=done)
        if not self.console.is_terminal and time.monotonic() >= self._line_due:  # a job's log shows no bar
            self._line_due = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES
            seconds = self.bar.tasks[0].time_remaining
            left = "" if seconds is None else f", at most {_duration(seconds)} left"
            self.console.print(f"  {stage}: {done / news.total:.0%}{left}")


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(f"  {record.getMessage()}")


@contextmanager
def watching(log: Path, *, quiet: bool = False) -> Iterator[ProgressDisplay]:
    """Show progress on standard error, and send all that the libraries and workers print to `log`."""
    display = ProgressDisplay(
        Console(file=sys.stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
    )
    log.parent.mkdir(parents=True, exist_ok=True)
    terminal = sys.stderr
    with log.open("a", buffering=1, encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        _redirect_handlers(terminal, file)
        WORKER_LOG.addHandler(handler := logging.StreamHandler(file))
        NOTICE_LOG.addHandler(handler)
        NOTICE_LOG.addHandler(console_handler := _ConsoleHandler(display.console))
        try:
            with display.bar:
                yield display
        finally:
            WORKER_LOG.removeHandler(handler)
            NOTICE_LOG.removeHandler(handler)
            NOTICE_LOG.removeHandler(console_handler)
            _redirect_handlers(file, terminal)


def _redirect_handlers(old: object, new: Any) -> None:
    """A logging handler keeps the stream that it was created with."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    for handler in [handler for logger in loggers for handler in getattr(logger, "handlers", [])]:
        if vars(handler).get("stream") is old:
            handler.setStream(new)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
