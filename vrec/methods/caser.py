"""Caser (Tang and Wang, 2018): convolutions over the latest items' embeddings, read as an image.

It has no user embedding here: a recommender is given a history, and its user may be new.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.common.sequential import ItemScorer, LossSettings, ScorerMethod, ScorerSettings, TrainScorer
from vrec.tensors import PAD


class CaserSettings(ScorerSettings):
    window: int = Field(5, ge=1, le=100)
    """How many of the latest items it reads."""
    horizontal_filters: int = Field(16, ge=1)
    """For each height from 1 to the window. Each finds a run of items, wherever it is."""
    vertical_filters: int = Field(4, ge=1)
    """Each is a weighted sum over the window's places."""


class CaserLoss(LossSettings):
    negatives: int = Field(3, ge=1)


class CaserModel(ItemScorer):
    def __init__(self, settings: CaserSettings, item_count: int) -> None:
        super().__init__(item_count, settings.width)
        width, self.window = settings.width, settings.window
        self.horizontal = nn.ModuleList(
            nn.Conv1d(width, settings.horizontal_filters, height) for height in range(1, self.window + 1)
        )
        self.vertical = nn.Linear(self.window, settings.vertical_filters)
        features = self.window * settings.horizontal_filters + width * settings.vertical_filters
        self.dense = nn.Sequential(nn.Dropout(settings.dropout), nn.Linear(features, width), nn.ReLU())
        self.targets = nn.Embedding(item_count, width + 1)  # the last column is the item's bias
        nn.init.normal_(self.targets.weight, std=0.02)

    def encode(self, histories: Tensor) -> Tensor:
        latest = F.pad(histories, (self.window, 0), value=PAD)[:, -self.window :]
        embedded = self.items(latest.clamp(min=0)) * (latest != PAD)[..., None]
        image = embedded.mT * self.items.embedding_dim**0.5
        runs = [filters(image).relu().amax(2) for filters in self.horizontal]
        state = self.dense(torch.cat([*runs, self.vertical(image).flatten(1)], 1))
        return F.pad(state, (0, 1), value=1.0)

    def as_targets(self, items: Tensor) -> Tensor:
        return self.targets(items)


class TrainCaser(TrainScorer):
    model: CaserSettings

    def build(self, item_count: int, history_length: int) -> ItemScorer:
        return CaserModel(self.model, item_count)


class Caser(ScorerMethod):
    STAGE = TrainCaser

    model: CaserSettings = CaserSettings()
    loss: CaserLoss = CaserLoss()


METHOD = Caser
