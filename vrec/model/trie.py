"""The catalogue's token sequences as a trie of flat arrays on the host."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vrec.model import ragged
from vrec.tensors import PAD

ROOT = 0


@dataclass(frozen=True)
class Trie:
    """Nodes are numbered level by level, so the children of a node are consecutive.

    Items with equal sequences share a leaf, and leaves are numbered in the order of their sequences.
    """

    item_leaves: np.ndarray  # [items]
    sequences: np.ndarray  # [leaves, longest], sorted
    lengths: np.ndarray  # [leaves]
    paths: np.ndarray  # [leaves, levels], the nodes from below the root to the leaf, then PAD
    # One entry per node:
    parents: np.ndarray
    tokens: np.ndarray  # the token that chooses this node among its siblings
    depths: np.ndarray  # tokens from the root
    longest: np.ndarray  # the longest sequence below
    first_leaves: np.ndarray
    last_leaves: np.ndarray
    first_children: np.ndarray
    child_counts: np.ndarray

    @staticmethod
    def build(item_sequences: Tensor, *, skip_forced: bool) -> Trie:
        """Build the trie of `item_sequences` [items, longest], padded with PAD, none a prefix of another.

        With `skip_forced`, an edge also holds the tokens that follow it without a choice, so every node
        below the root either branches or is a leaf.
        """
        sequences, item_leaves = np.unique(item_sequences.numpy(), axis=0, return_inverse=True)
        return Trie(item_leaves, sequences, **_build_nodes(sequences, skip_forced))

    def get_title_lengths(self, items: np.ndarray) -> np.ndarray:
        return self.lengths[self.item_leaves[items]]

    def get_children(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return all children of `nodes`, packed: the index in `nodes` of each one's parent, and itself."""
        counts = self.child_counts[nodes]
        children = ragged.concatenate_ranges(self.first_children[nodes], counts)
        return np.repeat(np.arange(len(nodes)), counts), children

    def get_ancestor_mask(self, leaves: np.ndarray) -> np.ndarray:
        """Return whether each node is on the path from the root to one of `leaves`."""
        mask = np.zeros(len(self.tokens), bool)
        mask[self.paths[leaves].clip(min=ROOT)] = True
        return mask

    def get_edge_tokens(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the packed tokens from each node's parent to it, their index in `nodes`, and their depth."""
        first_depths = self.depths[self.parents[nodes]]
        node_indices, offsets = ragged.get_segment_indices(self.depths[nodes] - first_depths)
        depths = first_depths[node_indices] + offsets
        tokens = self.sequences[self.first_leaves[nodes][node_indices], depths]
        return tokens.astype(np.int64), node_indices, depths


def _build_nodes(sequences: np.ndarray, skip_forced: bool) -> dict[str, np.ndarray]:
    """Split the sorted sequences one level at a time; each node covers a consecutive range of them."""
    lengths = (sequences != PAD).sum(1)
    level = {
        "parents": PAD,
        "tokens": PAD,
        "depths": 0,
        "longest": lengths.max(),
        "first_leaves": 0,
        "last_leaves": len(sequences) - 1,
    }
    levels = [{name: np.array([value], np.int64) for name, value in level.items()}]
    paths = []
    # The sequences that have not reached their leaf, with the node and depth at which each stands.
    leaves = np.arange(len(sequences))
    nodes, depths = np.full_like(leaves, ROOT), np.zeros_like(leaves)
    node_count = 1
    while len(leaves):
        tokens = sequences[leaves, depths].astype(np.int64)
        opens_child = np.r_[True, (np.diff(nodes) != 0) | (np.diff(tokens) != 0)]
        firsts = np.flatnonzero(opens_child)
        low, high = leaves[firsts], leaves[np.r_[firsts[1:], len(leaves)] - 1]
        if skip_forced:
            shared_prefix = (sequences[low] != sequences[high]).argmax(1)
            child_depths = np.where(low == high, lengths[low], shared_prefix)
        else:
            child_depths = depths[firsts] + 1
        levels.append(
            {
                "parents": nodes[firsts],
                "tokens": tokens[firsts],
                "depths": child_depths,
                "longest": np.maximum.reduceat(lengths[leaves], firsts),
                "first_leaves": low,
                "last_leaves": high,
            }
        )
        child = opens_child.cumsum() - 1
        nodes, depths = node_count + child, child_depths[child]
        node_count += len(firsts)
        paths.append(np.full(len(sequences), PAD, np.int32))
        paths[-1][leaves] = nodes
        unfinished = depths < lengths[leaves]
        leaves, nodes, depths = leaves[unfinished], nodes[unfinished], depths[unfinished]

    arrays = {name: np.concatenate([level[name] for level in levels]) for name in levels[0]}
    child_counts = np.bincount(arrays["parents"][1:], minlength=node_count)
    return arrays | {
        "lengths": lengths,
        "paths": np.stack(paths, 1),
        "child_counts": child_counts,
        "first_children": 1 + child_counts.cumsum() - child_counts,
    }
