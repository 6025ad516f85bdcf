"""LatentTTS (You et al., 2025): several latent paths are sampled, and the most confident one answers.

As in the VRec paper's comparison, it decodes LatentR3, and confidence stands in for a reward model.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.interface import Candidates, Facts, Inputs, Recommender, Stage
from vrec.methods.latentr3 import LatentR3
from vrec.methods.vrec.decoding import Decode
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.stages import TrainReasoner
from vrec.settings import Settings


class SamplingSettings(Settings):
    paths: int = Field(4, ge=1, le=256)
    """Latent paths for each user. The one whose best title scores highest answers."""
    kind: Literal["dropout", "gaussian"] = "dropout"
    """How every thought of a path is disturbed."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The share of a thought's coordinates that `dropout` zeroes."""
    noise: float = Field(0.6, ge=0)
    """The standard deviation that `gaussian` adds."""
    seed: int = Field(0, ge=0)
    """Seeds the paths. All users get the same draws, so a ranking does not depend on its batch."""


class ParallelRecommender(TitleRecommender):
    factors: Tensor  # [m, paths, d]
    offsets: Tensor

    def __init__(self, inputs: Inputs, plain: TitleRecommender, sampling: SamplingSettings) -> None:
        super().__init__(inputs, plain.model, plain.decoding)
        shape = self.reasoning_steps, sampling.paths, self.model.backbone.width
        random = torch.Generator().manual_seed(sampling.seed)
        dropout, noise = (sampling.dropout, 0.0) if sampling.kind == "dropout" else (0.0, sampling.noise)
        kept = torch.rand(shape, generator=random) >= dropout
        self.factors = nn.Buffer(kept / (1 - dropout), persistent=False)
        self.offsets = nn.Buffer(noise * torch.randn(shape, generator=random), persistent=False)

    def candidates(self, histories: Tensor, k: int, thoughts: Tensor | None = None) -> Candidates:
        if thoughts is not None:
            return super().candidates(histories, k, thoughts)
        paths = self.factors.shape[1]

        def perturb(step: int, thought: Tensor) -> Tensor:
            disturbed = thought.unflatten(0, (-1, paths)) * self.factors[step] + self.offsets[step]
            return disturbed.flatten(0, 1).to(thought.dtype)

        leaves, scores = self.search(histories, k, copies=paths, perturb=perturb)
        chosen = scores.max(1).reshape(-1, paths).argmax(1) + paths * np.arange(len(histories))
        return self.get_items(leaves[chosen], scores[chosen])

    def estimate_row_bytes(self, histories: Tensor, k: int) -> Tensor:
        beam_count, paths = max(k, self.decoding.beams), self.factors.shape[1]
        return self.model.estimate_inference_bytes(histories, beam_count, copies=paths)


class SamplePaths(Decode):
    sampling: SamplingSettings

    def adapted(self, inputs: Inputs, plain: TitleRecommender) -> Recommender:
        return ParallelRecommender(inputs, plain, self.sampling)


class LatentTTS(LatentR3):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = (*LatentR3.INFERENCE_SETTINGS, "sampling")
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {"sampling": {"noise": 0.1, "dropout": 0.05}}

    sampling: SamplingSettings = SamplingSettings()

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        stages = super().stages(facts, seed)
        assert isinstance(stages[-1], TrainReasoner)
        return [*stages, SamplePaths(name="sampling", trained=stages[-1], sampling=self.sampling)]


METHOD = LatentTTS
