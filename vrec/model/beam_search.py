"""Beam search over a trie, for a batch of users. The host selects beams from one read of scores a step."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from vrec.errors import DivergenceError
from vrec.model import ragged
from vrec.model.trie import ROOT, Trie
from vrec.tensors import PAD

type Guide = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From users, nodes and the model's log p of each, the scores to rank by. They never rise along a path."""


class Beams(Protocol):
    """A model's state for each live beam. It starts with one beam per user, at the root."""

    def __len__(self) -> int: ...

    def compute_log_probs(self, beams: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return log p(tokens[i] | beams[i]), given every continuation of every beam, in beam order."""

    def advance(self, users: np.ndarray, nodes: np.ndarray) -> None:
        """Replace the live beams by these `nodes`, each a child of one of its user's beams."""


def beam_search(
    model: Beams,
    trie: Trie,
    *,
    k: int,
    width: int,
    length_penalty: float,
    leaf_offsets: np.ndarray,
    allowed_nodes: np.ndarray | None = None,
    guide: Guide | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's best `k` leaves [B, k] and their scores, best first; all leaves, if there are fewer.

    A leaf scores log p / length^penalty + its offset, which is at most 0. Live beams cover disjoint
    parts of the trie and each holds a leaf, so `width` ≥ `k` always yields `k` distinct leaves.
    With `allowed_nodes`, the result of `Trie.get_ancestor_mask`, the search visits only those.
    """
    if width < k:
        raise ValueError(f"a beam of width {width} cannot return {k} results")
    leaf_count = len(trie.lengths) if allowed_nodes is None else (trie.child_counts[allowed_nodes] == 0).sum()
    results = _Results(len(model), min(k, leaf_count))
    users = np.arange(len(model))
    nodes, log_probs = np.full_like(users, ROOT), np.zeros(len(users), np.float32)

    while True:
        beams, nodes = trie.get_children(nodes)
        users, log_probs = users[beams], log_probs[beams] + model.compute_log_probs(beams, trie.tokens[nodes])
        scores = log_probs if guide is None else guide(users, nodes, log_probs)
        if allowed_nodes is not None:
            scores = np.where(allowed_nodes[nodes], scores, -np.inf)
        # Log-probabilities only fall, so no leaf below a node scores above this bound; a leaf reaches it.
        bounds = (
            scores / trie.longest[nodes].astype(np.float32) ** length_penalty if length_penalty else scores
        )

        is_leaf = trie.child_counts[nodes] == 0
        finished = np.flatnonzero(is_leaf)
        leaves = trie.first_leaves[nodes[finished]]
        results.add(users[finished], leaves, bounds[finished] + leaf_offsets[leaves])

        active = np.flatnonzero(~is_leaf & (bounds > results.get_thresholds(users)))
        if not len(active):
            break
        kept = active[ragged.select_segment_top_k(scores[active], users[active], width)]
        users, nodes, log_probs = users[kept], nodes[kept], log_probs[kept]
        model.advance(users, nodes)

    if not np.isfinite(results.scores).all():
        raise DivergenceError("the model's scores are not finite")
    return results.leaves, results.scores


class _Results:
    """Each user's best finished leaves, best first."""

    def __init__(self, user_count: int, k: int) -> None:
        self.leaves = np.full((user_count, k), PAD)
        self.scores = np.full((user_count, k), -np.inf, np.float32)

    def get_thresholds(self, users: np.ndarray) -> np.ndarray:
        """Return the score that a leaf must exceed to enter the results of each of `users`."""
        return self.scores[:, -1][users]

    def add(self, users: np.ndarray, leaves: np.ndarray, scores: np.ndarray) -> None:
        user_count, k = self.scores.shape
        better = np.flatnonzero(scores > self.get_thresholds(users))
        if not len(better):
            return
        better = better[ragged.select_segment_top_k(scores[better], users[better], k)]
        counts = np.bincount(users[better], minlength=user_count)
        leaves = np.hstack([self.leaves, ragged.pad_packed(leaves[better], counts, PAD)])
        scores = np.hstack([self.scores, ragged.pad_packed(scores[better], counts, -np.inf)])
        best = (-scores).argsort(kind="stable")[:, :k]
        self.leaves, self.scores = np.take_along_axis(leaves, best, 1), np.take_along_axis(scores, best, 1)
