"""GRU4Rec (Hidasi et al., 2016): a GRU reads the history, and its last state scores the items."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.common.sequential import (
    ItemScorer,
    LossSettings,
    SampledObjective,
    ScorerMethod,
    ScorerSettings,
    TrainScorer,
)
from vrec.tensors import PAD


class GRU4RecSettings(ScorerSettings):
    dropout: float = Field(0.3, ge=0, lt=1)
    hidden: int = Field(128, ge=1)
    """The width of the GRU's state."""
    layers: int = Field(1, ge=1)
    """Stacked GRUs."""


class GRU4RecLoss(LossSettings):
    negatives: int = Field(50, ge=1)


class GRU4RecModel(ItemScorer):
    def __init__(self, settings: GRU4RecSettings, item_count: int) -> None:
        super().__init__(item_count, settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.gru = nn.GRU(settings.width, settings.hidden, settings.layers, bias=False, batch_first=True)
        self.output = nn.Linear(settings.hidden, settings.width)

    def encode(self, histories: Tensor) -> Tensor:
        # Without biases, a zero input leaves the zero state as it is, so padding changes nothing.
        embedded = self.items(histories.clamp(min=0)) * (histories != PAD)[..., None]
        states, _ = self.gru(self.dropout(embedded) * self.items.embedding_dim**0.5)
        return self.output(states[:, -1])


class PairwiseObjective(SampledObjective):
    """BPR. The paper's negatives are the batch's other targets, which is drawing them by popularity."""

    def weigh(self, popularity: Tensor) -> Tensor:
        return popularity

    def compare(self, target: Tensor, negatives: Tensor, counted: Tensor) -> Tensor:
        return (F.softplus(negatives - target) * counted).sum(1) / counted.sum(1).clamp(min=1)


class TrainGRU4Rec(TrainScorer):
    SAMPLED = PairwiseObjective

    model: GRU4RecSettings

    def build(self, item_count: int, history_length: int) -> ItemScorer:
        return GRU4RecModel(self.model, item_count)


class GRU4Rec(ScorerMethod):
    STAGE = TrainGRU4Rec

    model: GRU4RecSettings = GRU4RecSettings()
    loss: GRU4RecLoss = GRU4RecLoss()


METHOD = GRU4Rec
