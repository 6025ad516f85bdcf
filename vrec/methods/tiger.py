"""TIGER (Rajput et al., 2023): an item is a few codes of an RQ-VAE, and a sequence model generates them.

As in the VRec paper's comparison, that model is a decoder: the one of VRec, with codes for tokens.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from vrec.methods.common.quantiser import (
    Quantised,
    Quantiser,
    QuantiserSchedule,
    QuantiserSettings,
    TrainQuantiser,
)
from vrec.methods.common.titles import TITLE_EMBEDDINGS, embed_titles, standardised
from vrec.methods.interface import Facts, FitStage, Inputs, Output, Schedule, Stage
from vrec.methods.vrec.generative import GenerativeMethod
from vrec.methods.vrec.stages import TrainReasoner
from vrec.model import ragged
from vrec.model.loading import embedding_count
from vrec.model.prompt import tokenise
from vrec.model.settings import BackboneSource, PromptSettings
from vrec.tensors import load_weights

_ITEMS_AT_ONCE = 4096


class AssignCodes(FitStage):
    """Its output is that of `tokenise`, with new tokens for the codes in place of titles."""

    quantiser: QuantiserSettings
    source: BackboneSource
    prompt: PromptSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return (TITLE_EMBEDDINGS, "quantiser")

    def separated(self, codes: Tensor, last_residuals: Tensor, last_codebook: Tensor) -> Tensor:
        """One more code numbers the items whose other codes are equal."""
        _, groups, sizes = codes.unique(dim=0, return_inverse=True, return_counts=True)
        offsets = torch.from_numpy(ragged.get_segment_indices(sizes.numpy())[1])
        numbers = torch.empty_like(groups).scatter(0, groups.argsort(stable=True), offsets)
        return torch.cat([codes, numbers[:, None]], 1)

    @torch.no_grad()
    def fit(self, inputs: Inputs) -> Output:
        embeddings = standardised(inputs[TITLE_EMBEDDINGS]["embeddings"])
        model = Quantiser(self.quantiser, embeddings)
        load_weights(model, inputs["quantiser"])
        parts: list[Quantised] = [model(part) for part in embeddings.split(_ITEMS_AT_ONCE)]
        nearest = torch.cat([part.codes for part in parts])
        codes = self.separated(
            nearest, torch.cat([part.residuals[:, -1] for part in parts]), model.codebooks[-1]
        )

        words = tokenise(["item"], self.source, self.prompt)
        first = max(int(words["vocabulary_size"]), embedding_count(self.source))
        sizes = codes.amax(0) + 1
        items = (codes + first + sizes.cumsum(0) - sizes).int()
        tokens = {
            "items": items,
            "targets": items.clone(),
            "vocabulary_size": first + sizes.sum(),
        }
        report = {
            f"codes_used/level_{n}": float(len(level.unique())) for n, level in enumerate(nearest.T, start=1)
        }
        for name, found in (("collisions", nearest), ("collisions_left", codes)):
            report[name] = float(len(found) - len(found.unique(dim=0)))
        return Output(tokens | {part: words[part] for part in ("instruction", "cue")}, report)


class Tiger(GenerativeMethod):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"reasoning_steps": 0, "softmax": "vocabulary"},
        "decoding": {"beams": 20},
    }
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"dropout": 0.1},
        "generation": {
            "epochs": 30,
            "batch_size": 256,
            "learning_rate": 2e-3,
            "weight_decay": 0.1,
            "patience": 5,
        },
    }
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "generation": {"learning_rate": 3e-4, "chain_rows": True}
    }
    CODES: ClassVar[type[AssignCodes]] = AssignCodes

    quantiser: QuantiserSettings = QuantiserSettings()
    quantisation: QuantiserSchedule = QuantiserSchedule()
    generation: Schedule

    @model_validator(mode="after")
    def _new_tokens_train(self) -> Self:
        if self.model.lora.rank:
            raise ValueError("model.lora.rank would freeze the codes' new embeddings untrained. Set it to 0")
        if not self.generation.epochs:
            raise ValueError("generation.epochs must be at least 1")
        return self

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        source = self.model.source
        return [
            embed_titles(source),
            *self.quantising(seed),
            self.CODES(name="tokens", quantiser=self.quantiser, source=source, prompt=self.model.prompt),
            TrainReasoner(name="generation", schedule=self.generation, **self.shared(seed)),
        ]

    def quantising(self, seed: int) -> list[Stage]:
        return [
            TrainQuantiser(name="quantiser", quantiser=self.quantiser, schedule=self.quantisation, seed=seed)
        ]


METHOD = Tiger
