"""How a pipeline tells the console, MLflow and a study what is happening."""

from vrec_platform.mailbox import Progress
from vrec_platform.records import Measurement, Record


class Observer:
    """Passes each event on to `others`. A subclass overrides what it cares about."""

    def __init__(self, *others: Observer) -> None:
        self._others = others

    def started(self, stage: str) -> None:
        for other in self._others:
            other.started(stage)

    def heard(self, stage: str, news: Progress | Measurement) -> None:
        for other in self._others:
            other.heard(stage, news)

    def finished(self, record: Record, *, reused: bool) -> None:
        for other in self._others:
            other.finished(record, reused=reused)
