"""D3 (Bao et al., 2024): generating titles without length normalisation, guided by a collaborative model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch.nn.functional as F
from pydantic import Field, SerializeAsAny, model_validator
from torch import Tensor

from vrec.methods.common.sequential import ItemScorer, TrainScorer
from vrec.methods.interface import Candidates, Facts, Inputs, Recommender, Schedule, Stage
from vrec.methods.sasrec import SASRec
from vrec.methods.vrec import presets
from vrec.methods.vrec.decoding import Decode
from vrec.methods.vrec.generative import TitleMethod
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.stages import TrainReasoner
from vrec.settings import Settings
from vrec.tensors import Tensors

_LEAST_MASS = 1e-15  # what a difference of sums of doubles can tell from zero


class GuidanceSettings(Settings):
    weight: float = Field(0.5, ge=0, le=1)
    """A token scores (1 − weight) · log p + weight · log(its share of SASRec's mass below its prefix)."""


class GuidedRecommender(TitleRecommender):
    def __init__(self, inputs: Inputs, plain: TitleRecommender, scorer: ItemScorer, weight: float) -> None:
        super().__init__(inputs, plain.model, plain.decoding)
        self.scorer, self.weight = scorer, weight

    def candidates(self, histories: Tensor, k: int, thoughts: Tensor | None = None) -> Candidates:
        trie = self.model.trie
        # The items below a node are consecutive in this order, so their mass is a difference of two sums.
        probabilities = self.scorer(histories).double().softmax(1)[:, self.items_by_leaf]
        sums = F.pad(probabilities.cumsum(1), (1, 0)).cpu().numpy()
        edges = np.pad(self.leaf_sizes.cumsum(), (1, 0))

        def guide(users: np.ndarray, nodes: np.ndarray, log_probs: np.ndarray) -> np.ndarray:
            """The tokens' shares multiply to the mass of the whole prefix."""
            mass = (
                sums[users, edges[trie.last_leaves[nodes] + 1]] - sums[users, edges[trie.first_leaves[nodes]]]
            )
            log_mass = np.log(mass.clip(min=_LEAST_MASS)).astype(np.float32)
            return (1 - self.weight) * log_probs + self.weight * log_mass

        return self.get_items(*self.search(histories, k, guide=guide))


class Guide(Decode):
    collaborative: SerializeAsAny[TrainScorer]
    guidance: GuidanceSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, self.collaborative.name)

    def adapted(self, inputs: Inputs, plain: TitleRecommender) -> Recommender:
        scorer = self.collaborative.scorer(inputs, inputs[self.collaborative.name])
        return GuidedRecommender(inputs, plain, scorer, self.guidance.weight)

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        return super().export(inputs, folder) | self.collaborative.export(inputs, folder)


class D3(TitleMethod):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("decoding", "guidance")
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"model": {"reasoning_steps": 0}}
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "joint": presets.FOR_SCRATCH["joint"],
        "guidance": {"weight": 0.8},
    }
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {"joint": presets.FOR_PRETRAINED["joint"]}

    joint: Schedule  # VRec's second stage, so that both get as many updates
    guidance: GuidanceSettings = GuidanceSettings()
    sasrec: SASRec = SASRec()

    @model_validator(mode="after")
    def _as_published(self) -> Self:
        if self.model.reasoning_steps or self.decoding.length_penalty:
            raise ValueError(
                "D3 has no thoughts and no length penalty. Use method=vrec verifier.aspects=[] for those"
            )
        return self

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        lineage, sasrec = self.warming(facts, seed), self.sasrec.stage(seed)
        lineage.train(TrainReasoner, "joint", self.joint)
        guide = Guide(name="guidance", trained=lineage.last, collaborative=sasrec, guidance=self.guidance)
        return [self.tokenising(), sasrec, *lineage.stages, guide]


METHOD = D3
