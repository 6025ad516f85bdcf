"""A last stage that trains nothing, and decodes a trained model in its own way."""

from abc import abstractmethod
from pathlib import Path

from pydantic import SerializeAsAny

from vrec.methods.interface import FitStage, Inputs, Output, RankingStage, Recommender
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.stages import TrainReasoner
from vrec.tensors import Tensors


class AfterTraining(RankingStage):
    """A stage that ranks with the model of an earlier one."""

    trained: SerializeAsAny[TrainReasoner]

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.trained.needs, self.trained.name)

    @property
    def thinks(self) -> bool:
        return self.trained.thinks


class Decode(FitStage, AfterTraining):
    @abstractmethod
    def adapted(self, inputs: Inputs, plain: TitleRecommender) -> Recommender: ...

    def fit(self, inputs: Inputs) -> Output:
        return Output({})

    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender:
        return self.adapted(inputs, self.trained.recommender(inputs, inputs[self.trained.name]))

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        return self.trained.export(inputs, folder)

    def restore(self, inputs: Inputs, folder: Path) -> Recommender:
        return self.adapted(inputs, self.trained.restore(inputs, folder))
