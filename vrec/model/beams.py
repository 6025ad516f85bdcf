"""A `Reasoner`'s state for each live beam of a search."""

import numpy as np

from vrec.model.batch import Batch
from vrec.model.collator import get_title_layout
from vrec.model.prefill import RowTree
from vrec.model.reasoner import Reasoner, Reasoning
from vrec.model.token_head import add_candidate_tokens
from vrec.model.token_tree import PassTokens, get_order
from vrec.tensors import section


class CachedBeams:
    """Implements `Beams`. A user's beams are branches of one cache, so nothing is copied or reordered."""

    def __init__(self, model: Reasoner, reasoning: Reasoning, rows: RowTree) -> None:
        self._model, self._cache, self._rows, self._tree = model, reasoning.cache, rows, rows.tree
        self._states = model.compute_choice_states(reasoning)

    def __len__(self) -> int:
        return len(self._states)

    def compute_log_probs(self, beams: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        batch = Batch()
        add_candidate_tokens(batch, beams, tokens)
        return self._model.token_head(self._states, batch.to(self._states.device)).cpu().numpy()

    def advance(self, users: np.ndarray, nodes: np.ndarray) -> None:
        trie, backbone, batch = self._model.trie, self._model.backbone, Batch()
        tokens, beams, depths = trie.get_edge_tokens(nodes)
        token_users, token_nodes = users[beams], nodes[beams]
        ranks, positions = self._rows.ranks[token_users], self._rows.lengths[token_users] + depths
        backbone.require_positions(positions)
        # The leaves below a node are its branches, so a beam attends to the tokens of its ancestors.
        orders = get_order(ranks, trie.first_leaves[token_nodes], positions)
        ends = get_order(ranks, trie.last_leaves[token_nodes] + 1, 0)
        layout = get_title_layout(static=backbone.execution.static)
        self._tree = self._tree.add_pass(batch, PassTokens(positions, orders, ends, segments=ranks), layout)
        batch.add("tokens", tokens)
        batch.add("last_tokens", np.bincount(beams).cumsum() - 1)
        tensors = batch.to(self._states.device)
        states = backbone(backbone.embed(tensors["tokens"]), section(tensors, layout.name), self._cache)
        self._states = states.index_select(0, tensors["last_tokens"])
