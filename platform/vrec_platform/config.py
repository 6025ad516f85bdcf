"""The typed description of a run: the platform's settings beside the method's own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from vrec.data.settings import DataSettings
from vrec.evaluation.settings import EvaluationSettings
from vrec.methods import find_method
from vrec.methods.interface import Facts, Method
from vrec.settings import Settings
from vrec_platform.compute import ComputeSettings
from vrec_platform.validation import fields_of, validated


class RunSettings(Settings):
    method: str
    """The recommender: a module of `vrec.methods`."""
    name: str | None = Field(None, min_length=1, max_length=250)
    """The run's name in MLflow. Unset: the method's."""
    experiment: str = Field("vrec", min_length=1, max_length=250)
    """The MLflow experiment that holds the run."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds initial weights, the order of rows, dropout and clustering."""
    init_from: str | None = Field(None, min_length=1)
    """A finished run, by id, alias or name, whose weights training starts from."""
    data: DataSettings
    train: ComputeSettings = ComputeSettings()
    evaluation: EvaluationSettings = EvaluationSettings()


@dataclass(frozen=True)
class Config:
    run: RunSettings
    method: Method

    @staticmethod
    def from_values(values: Mapping[str, Any]) -> Config:
        """Validate nested values. A `SettingError` lists every mistake with its remedy."""
        method = find_method(values.get("method"))
        own = {key: value for key, value in values.items() if key in RunSettings.model_fields}
        rest = {key: value for key, value in values.items() if key not in own}
        known = [key for model in (RunSettings, method) for key, _ in fields_of(model)]
        return Config(validated(RunSettings, {"data": {}} | own, known), validated(method, rest, known))

    def values(self) -> dict[str, Any]:
        """Every setting, in the form that `from_values` reads."""
        return self.run.model_dump(mode="json") | self.method.model_dump(mode="json")

    def facts(self, categories: float) -> Facts:
        """On data whose items fall in this many `categories`."""
        return Facts(has_categories=categories > 1, has_initial_weights=self.run.init_from is not None)

    def with_run(self, **changes: Any) -> Config:
        return replace(self, run=self.run.model_copy(update=changes))
