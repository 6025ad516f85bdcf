"""Counts of which item followed which in training. Simple, and hard to beat."""

from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vrec.methods.common.counts import damped, decayed, packed, unpacked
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
from vrec.settings import Settings
from vrec.tensors import Tensors


class TransitionSettings(Settings):
    count_decay: float = Field(0.7, gt=0, le=1)
    """C[a, y] gains count_decay^k when item a stands k places before the end of a history with target y."""
    reverse_weight: float = Field(0.5, ge=0)
    """S = C + reverse_weight · Cᵀ."""
    shrinkage: float = Field(5.0, gt=0)
    """Each row of S is divided by √(its sum + shrinkage)."""
    history_decay: float = Field(0.6, gt=0, le=1)
    """A history scores Σ history_decay^k · S[a, :]."""


class TransitionRecommender(Recommender):
    def __init__(self, inputs: Inputs, matrix: Tensors, decay: float) -> None:
        super().__init__(inputs.catalogue, inputs["train"])
        self._strengths = unpacked(matrix, len(inputs.catalogue))
        self._decay = decay

    def candidates(self, histories: Tensor, k: int) -> Candidates:
        scores = decayed(histories, self._decay, len(self.titles)) @ self._strengths
        return Candidates.everything(
            torch.from_numpy(scores.astype(np.float32).toarray()).to(histories.device)
        )


class CountTransitions(FitStage, RankingStage):
    model: TransitionSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, inputs: Inputs) -> Output:
        train, item_count = inputs["train"], len(inputs.catalogue)
        targets = decayed(train["target"][:, None], 1.0, item_count)
        counts = decayed(train["history"], self.model.count_decay, item_count).T @ targets
        strengths = damped(counts + self.model.reverse_weight * counts.T, self.model.shrinkage)
        return Output(packed(strengths), {"pairs": strengths.nnz})

    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender:
        return TransitionRecommender(inputs, output, self.model.history_decay)


class Transitions(Method):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("model.history_decay",)

    model: TransitionSettings = TransitionSettings()

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        return [CountTransitions(name="transitions", model=self.model)]


METHOD = Transitions
