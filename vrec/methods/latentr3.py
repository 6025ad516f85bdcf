"""LatentR3 (Zhang et al., 2025): latent thoughts before the title, warmed up and then reinforced."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from vrec.methods.interface import Facts, Stage
from vrec.methods.vrec import presets
from vrec.methods.vrec.generative import TitleMethod
from vrec.methods.vrec.reinforcement import ReinforcementSettings


class LatentR3(TitleMethod):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("decoding", "model.reasoning_steps")
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"model": {"reasoning_steps": 1}}
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {"rl": presets.FOR_SCRATCH["rl"]}

    rl: ReinforcementSettings = ReinforcementSettings()

    @model_validator(mode="after")
    def _thinks(self) -> Self:
        if not self.model.reasoning_steps:
            raise ValueError(
                "model.reasoning_steps must be at least 1. Use method=d3 for a model without thoughts"
            )
        return self

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        lineage = self.warming(facts, seed, self.rl)
        return [self.tokenising(), *lineage.stages[:-1], lineage.last]


METHOD = LatentR3
