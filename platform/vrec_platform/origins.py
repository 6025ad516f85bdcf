"""A finished run as the origin of another's weights."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from vrec.errors import SettingError
from vrec.methods.interface import Facts, Method
from vrec_platform.config import Config
from vrec_platform.prepare import PREPARE
from vrec_platform.records import Record
from vrec_platform.registry import Run
from vrec_platform.storage import StorageError
from vrec_platform.store import Store


@dataclass(frozen=True)
class Origin:
    run: Run

    def __post_init__(self) -> None:
        if self.run.is_study or self.run.status != "finished":
            what = "a study" if self.run.is_study else self.run.status
            raise SettingError(
                f"Run {self.run.id} is {what}, so it has no weights to offer. Name a finished run."
            )

    @cached_property
    def config(self) -> Config:
        return Config.from_values(self.run.config)

    @property
    def facts(self) -> Facts:
        return self.config.facts(self.run.metrics[f"{PREPARE}/categories"])

    @property
    def weights(self) -> dict[str, str]:
        """The blobs that hold its model, in the order in which they are loaded."""
        return {
            name: self.run.stages[name].files["output"] for name in json.loads(self.run.tags["vrec.weights"])
        }

    def require_to_fit(self, method: Method) -> None:
        if not self.weights:
            raise SettingError(f"init_from: run {self.run.id} trained no weights. Name a run that did.")
        if reason := method.misfit(self.config.method):
            raise SettingError(f"init_from: the weights of run {self.run.id} do not fit: {reason}.")

    def require_same_data(self, prepared: Record, parts: Iterable[str], setting: str) -> None:
        for part in parts:
            if prepared.files[part] != self.run.stages[PREPARE].files[part]:
                what = "catalogue" if part == "items" else f"{part} split"
                raise SettingError(
                    f"{setting}: run {self.run.id} had another {what}, and needs it. Use that run's data."
                )

    def record(self, stage: str, store: Store) -> Record:
        """The stage as that run had it, whatever the code has become since."""
        link = self.run.stages[stage]
        if not all(store.exists(f"blobs/{blob}") for blob in link.files.values()):
            raise StorageError(
                f"The store lacks stage {stage} of run {self.run.id}. Set VREC_STORAGE to its store."
            )
        return Record(name=stage, settings={}, **link.model_dump(exclude={"reused"}))
