"""The settings of `evidence`, and the stages that they call for."""

from typing import Literal

from pydantic import Field

from vrec.methods.common.statistics import STATISTICS, Summarise
from vrec.methods.evidence.stages import Describe, MeasureFeatures, ShortlistSettings, TrainRanker
from vrec.methods.interface import Facts, Method, Schedule, Stage


class RankerSchedule(Schedule):
    epochs: int = Field(6, ge=1)
    batch_size: int = Field(64, ge=1)
    learning_rate: float = Field(1e-2, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    patience: int = Field(6, ge=1)
    select: Literal["ndcg", "loss"] = "loss"


class Evidence(Method):
    shortlist: ShortlistSettings = ShortlistSettings()
    width: int = Field(32, ge=1, le=4096)
    """The ranker has hidden layers of twice this width, and of this width."""
    schedule: RankerSchedule = RankerSchedule()

    def ranking(self, seed: int) -> TrainRanker:
        return TrainRanker(
            name="ranker",
            width=self.width,
            shortlist_size=self.shortlist.size,
            schedule=self.schedule,
            seed=seed,
        )

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        describe = Describe(name="features", shortlist=self.shortlist)
        return [Summarise(name=STATISTICS), describe, MeasureFeatures(name="scales"), self.ranking(seed)]
