"""SETRec (Lin et al., 2025): an item is a set of continuous tokens, and the next set is scored at once."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.common.autoencoder import Autoencoder
from vrec.methods.common.backbones import BackboneMethod, exported, restored
from vrec.methods.common.sequential import ITEM_EMBEDDINGS
from vrec.methods.common.titles import TITLE_EMBEDDINGS, embed_titles, standardised
from vrec.methods.interface import (
    Candidates,
    Facts,
    Inputs,
    Objective,
    RankingStage,
    Recommender,
    RowCosts,
    Schedule,
    Stage,
    TrainStage,
)
from vrec.methods.sasrec import SASRec
from vrec.model import ragged
from vrec.model.backbone import Backbone
from vrec.model.batch import ROWS, Batch
from vrec.model.loading import load_language_model
from vrec.model.lora import add_adapters, merge_adapters
from vrec.model.prefill import get_prefill_layout
from vrec.model.settings import BackboneSettings
from vrec.model.token_tree import PassTokens, TokenTree, get_order
from vrec.settings import Settings
from vrec.tensors import PAD, Tensors, lines_of, load_weights, section


class SetSettings(Settings):
    semantic_tokens: int = Field(2, ge=1, le=64)
    """N. With its collaborative token, an item has N + 1."""
    hidden: tuple[Annotated[int, Field(ge=1)], ...] = (512, 256, 128)
    """The hidden layers of the encoder that makes them. The decoder mirrors them."""
    alpha: float = Field(0.5, ge=0)
    """α, the weight of the reconstruction error."""
    beta: float = Field(0.1, ge=0, le=1)
    """An item scores (1 − β) · its collaborative logit + β · the sum of its semantic logits."""


class SetSchedule(Schedule):
    epochs: int = Field(20, ge=1)
    batch_size: int = Field(512, ge=1)


class SetModel(nn.Module):
    collaborative: Tensor
    semantic: Tensor

    def __init__(
        self, model: BackboneSettings, sets: SetSettings, collaborative: Tensor, semantic: Tensor
    ) -> None:
        super().__init__()
        language_model = load_language_model(model.source)
        if model.lora.rank:
            add_adapters(language_model, model.lora)
        self.backbone = Backbone(language_model, model.dropout)
        self.backbone.decoder.get_input_embeddings().requires_grad_(False)  # no word is ever read
        width = self.backbone.width
        self.collaborative = nn.Buffer(standardised(collaborative), persistent=False)
        self.semantic = nn.Buffer(standardised(semantic), persistent=False)
        self.projection = nn.Linear(collaborative.shape[1], width)
        self.autoencoder = Autoencoder(semantic.shape[1], sets.hidden, sets.semantic_tokens * width)
        self.queries = nn.Embedding(1 + sets.semantic_tokens, width)

    def item_sets(self) -> Tensor:
        """[items, N + 1, d], the collaborative token first."""
        dtype, width = self.queries.weight.dtype, self.backbone.width
        semantic = self.autoencoder.encoder(self.semantic.to(dtype)).unflatten(1, (-1, width))
        return torch.cat([self.projection(self.collaborative.to(dtype))[:, None], semantic], 1)

    def collate(self, histories: np.ndarray) -> Batch:
        """Return the pass over the sets of `histories`, each row followed by the set of queries.

        The tokens of a set share a position, and each attends only to itself and the row's earlier sets.
        """
        batch, size = Batch(), self.queries.num_embeddings
        sequences = np.pad(histories, ((0, 0), (0, 1)), constant_values=len(self.semantic))
        lengths = (sequences != PAD).sum(1)
        rows, offsets = ragged.get_segment_indices(lengths * size)
        positions = offsets // size
        self.backbone.require_positions(positions)
        starts = get_order(rows, 0, (positions + 1) * size)
        tokens = PassTokens(positions, get_order(rows, 0, offsets), get_order(rows + 1, 0, 0), starts)
        layout = get_prefill_layout(lengths.max() * size, static=self.backbone.execution.static)
        TokenTree().add_pass(batch, tokens, layout)
        set_tokens = sequences[sequences != PAD][:, None] * size + np.arange(size)
        batch.add("set_tokens", set_tokens.ravel(), layout.token_axis)
        batch.add("query_tokens", (lengths.cumsum()[:, None] - 1) * size + np.arange(size), ROWS)
        return batch

    def compute_answers(self, tensors: Tensors, item_sets: Tensor) -> Tensor:
        """Return the final state [B, N + 1, d] of each query, for the `tensors` of `collate`."""
        queries = self.queries(torch.arange(item_sets.shape[1], device=item_sets.device))
        tokens = lines_of(torch.cat([item_sets.flatten(0, 1), queries]), tensors["set_tokens"])
        # The size of a language model's own embeddings, so that its layers' outputs count beside them.
        scale = self.backbone.width**-0.5
        embeddings = F.dropout(tokens, self.backbone.dropout, self.training) * scale
        states = self.backbone(embeddings, section(tensors, "prompt"), self.backbone.create_cache(embeddings))
        return lines_of(states, tensors["query_tokens"]) * scale

    def count_tokens(self, histories: Tensor) -> Tensor:
        return (histories.cpu() != PAD).sum(1) * self.queries.num_embeddings


class SetObjective(Objective):
    HAS_STATIC_SHAPES = True

    model: SetModel

    def collate(self, rows: Tensors) -> Batch:
        batch = self.model.collate(rows["history"].numpy())
        batch.add("target", rows["target"], ROWS)
        return batch

    def forward(self, rows: Tensors) -> Tensors:
        item_sets, targets = self.model.item_sets(), rows["target"]
        answers = self.model.compute_answers(rows, item_sets)
        logits = (
            answers.transpose(0, 1) @ item_sets.permute(1, 2, 0)
        ).float()  # each query against its own kind
        losses = F.cross_entropy(logits.flatten(0, 1), targets.repeat(len(logits)), reduction="none")
        decoded = self.model.autoencoder.decoder(lines_of(item_sets[:, 1:].flatten(1), targets))
        return {
            "recommendation": losses.view(len(logits), -1).mean(0),
            "reconstruction": (decoded - self.model.semantic[targets]).square().mean(1),
        }

    def estimate_costs(self, rows: Tensors) -> RowCosts:
        model, activation_count = self.model, self.model.backbone.estimate_training_activations()
        # Rows share no tokens, and each query has an fp32 logit for every item.
        query_cost = model.queries.num_embeddings * (1 + 4 * len(model.semantic) // activation_count)
        overheads = model.count_tokens(rows["history"]) + query_cost
        return RowCosts(torch.zeros_like(overheads), overheads, activation_count)

    def checkpoint_activations(self) -> None:
        self.model.backbone.checkpoint_activations()


class SetRecommender(Recommender):
    def __init__(self, inputs: Inputs, model: SetModel, beta: float) -> None:
        super().__init__(inputs.catalogue, inputs["train"])
        self.model, self.beta = model, beta

    @cached_property
    def _item_sets(self) -> Tensor:
        return self.model.item_sets()

    def estimate_row_bytes(self, histories: Tensor, k: int) -> Tensor:
        return self.model.backbone.estimate_inference_bytes(self.model.count_tokens(histories))

    def candidates(self, histories: Tensor, k: int) -> Candidates:
        tensors = self.model.collate(histories.cpu().numpy()).to(histories.device)
        answers = self.model.compute_answers(tensors, self._item_sets).float()
        weighted = torch.cat([(1 - self.beta) * answers[:, :1], self.beta * answers[:, 1:]], 1)
        return Candidates.everything(weighted.flatten(1) @ self._item_sets.flatten(1).float().T)


class TrainSets(TrainStage, RankingStage):
    model: BackboneSettings
    sets: SetSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train", "valid", "sasrec", TITLE_EMBEDDINGS)

    @property
    def is_stochastic(self) -> bool:
        return self.model.dropout > 0

    def objective(self, inputs: Inputs) -> Objective:
        return SetObjective(
            self._untrained(inputs), {"recommendation": 1.0, "reconstruction": self.sets.alpha}
        )

    def recommender(self, inputs: Inputs, output: Tensors) -> SetRecommender:
        model = self._untrained(inputs)
        load_weights(model, output)
        if self.model.lora.rank:
            merge_adapters(model)
        return SetRecommender(inputs, model, self.sets.beta)

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        model = self.recommender(inputs, inputs[self.name]).model
        return {
            self.name: exported(model, model.backbone.decoder.get_input_embeddings().weight, folder),
            "sasrec": {ITEM_EMBEDDINGS: inputs["sasrec"][ITEM_EMBEDDINGS]},
            TITLE_EMBEDDINGS: inputs[TITLE_EMBEDDINGS],
        }

    def restore(self, inputs: Inputs, folder: Path) -> Recommender:
        return self.model_copy(update={"model": restored(self.model, folder)}).recommender(
            inputs, inputs[self.name]
        )

    def _untrained(self, inputs: Inputs) -> SetModel:
        return SetModel(
            self.model, self.sets, inputs["sasrec"][ITEM_EMBEDDINGS], inputs[TITLE_EMBEDDINGS]["embeddings"]
        )


class SETRec(BackboneMethod):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("sets.beta",)
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"dropout": 0.3},
        "schedule": {"learning_rate": 3e-3, "weight_decay": 0.1, "patience": 3},
    }
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"lora": {"rank": 8}},
        "sets": {"semantic_tokens": 6},
        "schedule": {"learning_rate": 3e-4, "patience": 2},
    }

    sets: SetSettings = SetSettings()
    schedule: SetSchedule
    sasrec: SASRec = SASRec()

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        return [
            embed_titles(self.model.source),
            self.sasrec.stage(seed),
            TrainSets(name="sets", model=self.model, sets=self.sets, schedule=self.schedule, seed=seed),
        ]


METHOD = SETRec
