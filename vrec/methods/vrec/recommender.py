"""Ranking items by generating their titles."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from vrec.methods.interface import Candidates, Check, Inputs, LatentRecommender
from vrec.methods.vrec.explanation import Glossary
from vrec.model import ragged
from vrec.model.beam_search import Guide, beam_search
from vrec.model.beams import CachedBeams
from vrec.model.prefill import compute_mean_states
from vrec.model.reasoner import Perturbation, Reasoner, Reasoning
from vrec.model.segments import segment_log_softmax
from vrec.model.settings import DecodingSettings
from vrec.tensors import PAD, Tensors


class TitleRecommender(LatentRecommender):
    """An item scores log p(its title) + log(its add-one smoothed share of that title's training rows)."""

    def __init__(
        self, inputs: Inputs, model: Reasoner, decoding: DecodingSettings, aspects: tuple[str, ...] = ()
    ) -> None:
        super().__init__(inputs.catalogue, inputs["train"])
        self.model, self.decoding, self.aspects = model, decoding, aspects
        self._glossary = Glossary(inputs.catalogue, aspects, inputs["groups"]["groups"]) if aspects else None
        self.reasoning_steps = model.settings.reasoning_steps
        leaves = model.trie.item_leaves
        self.leaf_sizes, self.items_by_leaf = np.bincount(leaves), leaves.argsort(kind="stable")
        self._leaf_starts = ragged.get_starts(self.leaf_sizes)
        self._log_shares = np.zeros(len(leaves), np.float32)
        if decoding.item_score == "share":
            log_counts, leaf_count = self.popularity.log1p(), len(self.leaf_sizes)
            self._log_shares = segment_log_softmax(log_counts, torch.from_numpy(leaves), leaf_count).numpy()
        self._leaf_offsets = self._get_leaf_maxima(self._log_shares)
        self._allowed_nodes: np.ndarray | None = None

    def restricted(self, allowed: Tensor) -> Self:
        other, trie, is_allowed = super().restricted(allowed), self.model.trie, allowed.cpu().numpy()
        other._allowed_nodes = trie.get_ancestor_mask(trie.item_leaves[is_allowed])
        other._leaf_offsets = self._get_leaf_maxima(np.where(is_allowed, self._log_shares, -np.inf))
        return other

    @torch.inference_mode()
    def explain(self, history: Tensor) -> list[list[Check]]:
        verdict = self.model.reason(self.model.prepare(history[None])).verdict
        return self._glossary.checks(verdict, self.popularity) if self._glossary and verdict else []

    def think(self, histories: Tensor) -> Tensor:
        return self.model.reason(self.model.prepare(histories)).adjusted

    def portray(self, histories: Tensor, targets: Tensor) -> Tensors:
        trie = self.model.trie
        titles = trie.sequences[trie.item_leaves[targets.cpu().numpy()]]
        title_states = compute_mean_states(titles, self.model.backbone)
        reasoning = self.model.reason(self.model.prepare(histories))
        vectors = {"thoughts": reasoning.thoughts, "targets": title_states[:, None]}
        if (verdict := reasoning.verdict) is not None:
            vectors["guidance"] = (verdict.weights[..., None] * verdict.guidance).sum(2)
        return vectors

    def estimate_row_bytes(self, histories: Tensor, k: int) -> Tensor:
        return self.model.estimate_inference_bytes(histories, max(k, self.decoding.beams))

    def candidates(self, histories: Tensor, k: int, thoughts: Tensor | None = None) -> Candidates:
        return self.get_items(*self.search(histories, k, thoughts=thoughts))

    def reason(
        self, tensors: Tensors, thoughts: Tensor | None, perturb: Perturbation | None = None
    ) -> Reasoning:
        """Return the model's own reasoning about the batch `tensors`, or one that injects `thoughts`."""
        if thoughts is None:
            return self.model.reason(tensors, perturb)
        return self.model.inject_thoughts(tensors, thoughts)

    def search(
        self,
        histories: Tensor,
        k: int,
        *,
        thoughts: Tensor | None = None,
        copies: int = 1,
        perturb: Perturbation | None = None,
        guide: Guide | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaves [B × copies, k] of the best titles, and their scores.

        A title competes with the score of its best item, so these titles hold the best k items.
        """
        model = self.model
        batch = model.collator.collate(
            histories.cpu().numpy(), copies=copies, injects_thoughts=thoughts is not None
        )
        reasoning = self.reason(batch.to(model.backbone.device), thoughts, perturb)
        leaves, scores = beam_search(
            CachedBeams(model, reasoning, batch.rows),
            model.trie,
            k=k,
            width=max(k, self.decoding.beams),
            length_penalty=self.decoding.length_penalty,
            leaf_offsets=self._leaf_offsets,
            allowed_nodes=self._allowed_nodes,
            guide=guide,
        )
        return leaves, scores - self._leaf_offsets[leaves]

    def get_items(self, leaves: np.ndarray, scores: np.ndarray) -> Candidates:
        """Return the items of the titles that `search` found, on the model's device."""
        sizes = self.leaf_sizes[leaves]
        items = self.items_by_leaf[
            ragged.concatenate_ranges(self._leaf_starts[leaves.ravel()], sizes.ravel())
        ]
        item_scores = np.repeat(scores.ravel(), sizes.ravel()) + self._log_shares[items]
        padded_items, padded_scores = (
            torch.as_tensor(ragged.pad_packed(values, sizes.sum(1), fill), device=self.titles.device)
            for values, fill in ((items, PAD), (item_scores, -np.inf))
        )
        return Candidates(padded_items, padded_scores)

    def _get_leaf_maxima(self, item_values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(item_values[self.items_by_leaf], self._leaf_starts)
