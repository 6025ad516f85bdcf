"""What is remembered of a stage."""

import time

from pydantic import BaseModel, Field, JsonValue

FORMAT = 1
"""The version of everything in a store. Raise it only together with a migration."""


class Measurement(BaseModel):
    """Figures taken at one moment of training."""

    step: int
    values: dict[str, float]
    milliseconds: int = Field(default_factory=lambda: time.time_ns() // 1_000_000)


class Product(BaseModel):
    """What computing a stage gives."""

    files: dict[str, str]  # blobs in the store, by role
    report: dict[str, float] = {}
    history: list[Measurement] = []


class Record(Product):
    """A finished stage's manifest: its product, and where that came from."""

    format: int = FORMAT
    name: str
    key: str
    settings: dict[str, JsonValue]
    inputs: dict[str, str]  # blobs or data files, by role; each is named by the digest of its contents
    seconds: float

    @property
    def prefix(self) -> str:
        return self.name.removeprefix("evaluate_")

    @property
    def metrics(self) -> dict[str, float]:
        """The report as MLflow names it, such as `groups/title/classes` and `test/ndcg_at_10`."""
        return {f"{self.prefix}/{name}": value for name, value in self.report.items()}
