"""The items that were chosen most often in training, the same for every user."""

from torch import Tensor

from vrec.methods.interface import (
    Candidates,
    Facts,
    FitStage,
    Inputs,
    Method,
    Output,
    RankingStage,
    Recommender,
    Stage,
)
from vrec.tensors import Tensors


class PopularityRecommender(Recommender):
    def candidates(self, histories: Tensor, k: int) -> Candidates:
        return Candidates.everything(self.popularity.float().expand(len(histories), -1))


class CountItems(FitStage, RankingStage):
    @property
    def needs(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, inputs: Inputs) -> Output:
        return Output({})  # every recommender already holds the counts, to break ties

    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender:
        return PopularityRecommender(inputs.catalogue, inputs["train"])


class Popularity(Method):
    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        return [CountItems(name="popularity")]


METHOD = Popularity
