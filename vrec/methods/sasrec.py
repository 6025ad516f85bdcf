"""SASRec (Kang and McAuley, 2018): causal self-attention over item ids.

It is also the collaborative model of VRec's groups, D3's guidance, LETTER and SETRec.
"""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from vrec.methods.common.sequential import ItemScorer, ScorerMethod, ScorerSettings, TrainScorer
from vrec.tensors import PAD, Tensors


class SASRecSettings(ScorerSettings):
    layers: int = Field(2, ge=1)
    """Attention blocks."""
    heads: int = Field(1, ge=1)
    """Attention heads."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class _Block(nn.Module):
    def __init__(self, settings: SASRecSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(settings.dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.Dropout(settings.dropout),
        )

    def forward(self, states: Tensor, visible: Tensor) -> Tensor:
        """The new states of the last places, as many as `visible` [B, 1, any, places] has lines."""
        asked = slice(-visible.shape[2], None)
        query, key, value = self.project(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query[:, :, asked], key, value, visible)
        states = states[:, asked] + self.mix(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)


class SASRecModel(ItemScorer):
    def __init__(self, settings: SASRecSettings, item_count: int, history_length: int) -> None:
        super().__init__(item_count, settings.width)
        self.positions = nn.Embedding(history_length, settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = nn.ModuleList(_Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        nn.init.normal_(self.positions.weight, std=0.02)

    def encode(self, histories: Tensor) -> Tensor:
        histories = histories[:, -self.positions.num_embeddings :]
        places = torch.arange(histories.shape[1], device=histories.device)
        # Positions count back from the latest item, so the amount of padding does not matter.
        items = self.items(histories.clamp(min=0)) * self.items.embedding_dim**0.5
        states = self.dropout(items + self.positions(places.flip(0)))
        earlier_items = (places < places[:, None]) & (histories != PAD)[:, None, None]
        visible = earlier_items | (places == places[:, None])
        for block in self.blocks:  # of the last block, only the latest item's state is read
            states = block(states, visible[:, :, -1:] if block is self.blocks[-1] else visible)
        return self.norm(states[:, -1])

    def resume(self, weights: Tensors) -> None:
        """A run with other histories shares the first positions."""
        known = weights["positions.weight"][: self.positions.num_embeddings]
        positions = torch.cat([known, self.positions.weight[len(known) :]])
        super().resume(weights | {"positions.weight": positions})


class TrainSASRec(TrainScorer):
    model: SASRecSettings

    def build(self, item_count: int, history_length: int) -> ItemScorer:
        return SASRecModel(self.model, item_count, history_length)


class SASRec(ScorerMethod):
    STAGE = TrainSASRec

    model: SASRecSettings = SASRecSettings()


METHOD = SASRec
