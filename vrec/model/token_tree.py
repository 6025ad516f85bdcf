"""The tokens of a batch as a tree, from which the host derives the attention indices of each pass.

Rows that share a prefix share its tokens, and titles or beams branch off their row. Each token has an
`order`, its rank in a depth-first traversal, and attends to itself and to every token whose interval
[`start`, `end`) contains that order. For a tree, a token's interval covers its descendants.

The cache gives each token a slot. Slot 0 belongs to padding, and no real token attends to it.
"""

from dataclasses import dataclass, field

import numpy as np

from vrec.model import ragged
from vrec.model.batch import Axis, Batch

_POSITION_BITS, _BRANCH_BITS = 20, 24
_KEYS_PER_CPU_BUCKET, _MAX_CPU_BUCKETS = 2000, 4
_KEY_ALIGNMENT = 16  # CUDA's fused attention needs aligned mask rows


def get_order(ranks: np.ndarray, branches: np.ndarray | int, positions: np.ndarray | int) -> np.ndarray:
    """Return the depth-first order of tokens, from their first row's rank and their first branch of it."""
    return (((ranks << _BRANCH_BITS) + branches) << _POSITION_BITS) + positions


@dataclass(frozen=True)
class PassTokens:
    """The N packed tokens of one backbone pass."""

    positions: np.ndarray
    orders: np.ndarray
    ends: np.ndarray
    starts: np.ndarray | None = None  # None: just after the token's own order
    segments: np.ndarray | None = None  # an attention group stays within a segment; ascending with `orders`


@dataclass(frozen=True)
class PassLayout:
    """How the queries of a pass are grouped, and under which axes its tensors are padded."""

    name: str
    group_size: int
    token_axis: Axis
    group_axis: Axis
    key_axis: Axis
    static: bool  # one bucket of full groups, for a GPU; otherwise several tight buckets, for a CPU


@dataclass(frozen=True)
class TokenTree:
    """The cached tokens that a later pass may attend to."""

    slot_count: int = 1
    keys: np.ndarray = field(default_factory=lambda: np.empty((4, 0), np.int64))  # slot, order, start, end

    def add_pass(self, batch: Batch, tokens: PassTokens, layout: PassLayout) -> TokenTree:
        """Add the tensors that `AttentionMetadata` reads to `batch`, and return the tree after the pass.

        Tokens that this pass does not attend to are dropped from the tree, like the ends of pruned beams.
        """
        token_count = len(tokens.orders)
        slots = self.slot_count + np.arange(token_count)
        starts = tokens.orders + 1 if tokens.starts is None else tokens.starts
        keys = np.concatenate([self.keys, np.stack([slots, tokens.orders, starts, tokens.ends])], axis=1)

        # With the queries sorted by order, each key is visible to one range of them.
        query_indices = tokens.orders.argsort(kind="stable")
        ranges = np.searchsorted(tokens.orders[query_indices], keys[1:])
        is_read = ranges[0] < ranges[2]
        keys, ranges = keys[:, is_read], ranges[:, is_read]

        segment_lengths = np.array([token_count])
        if tokens.segments is not None:
            segment_lengths = np.bincount(tokens.segments)
        groups = _AttentionGroups(query_indices, segment_lengths, layout.group_size, keys[0], ranges)
        batch.add(f"{layout.name}/positions", tokens.positions, layout.token_axis)
        batch.add(f"{layout.name}/slots", slots, layout.token_axis)
        batch.add_token_axis(layout.token_axis)
        groups.add_to(batch, layout)
        return TokenTree(self.slot_count + token_count, keys)


class _AttentionGroups:
    """Runs of consecutive sorted queries, each with the keys that at least one of its queries reads."""

    def __init__(
        self,
        query_indices: np.ndarray,
        segment_lengths: np.ndarray,
        group_size: int,
        key_slots: np.ndarray,
        key_ranges: np.ndarray,
    ) -> None:
        """`key_ranges` [3, keys] holds each key's order, start and end as indices of the sorted queries."""
        opens_group = ragged.get_segment_indices(segment_lengths)[1] % group_size == 0
        query_groups, self._first_queries = opens_group.cumsum() - 1, np.flatnonzero(opens_group)
        self._query_indices, self._query_counts = query_indices, np.bincount(query_groups)

        first_groups = query_groups[key_ranges[0]]
        group_counts = query_groups[key_ranges[2] - 1] - first_groups + 1
        pair_groups = ragged.concatenate_ranges(first_groups, group_counts)
        self._key_indices = np.repeat(np.arange(len(key_slots)), group_counts)[
            pair_groups.astype(np.min_scalar_type(query_groups[-1])).argsort(kind="stable")  # a radix sort
        ]
        self._key_counts = np.bincount(pair_groups)
        self._key_slots, self._key_ranges = key_slots, key_ranges[1:]

    def add_to(self, batch: Batch, layout: PassLayout) -> None:
        buckets = [np.arange(len(self._key_counts))]
        if not layout.static:
            bucket_count = 1 + int(self._key_counts.sum()) // _KEYS_PER_CPU_BUCKET
            bucket_count = min(bucket_count, _MAX_CPU_BUCKETS, len(self._key_counts))
            buckets = np.array_split(self._key_counts.argsort(kind="stable"), bucket_count)
        outputs, output_count = np.empty_like(self._query_indices), 0
        for index, groups in enumerate(buckets):
            name = f"{layout.name}/bucket_{index}"
            query_counts, key_counts = self._query_counts[groups], self._key_counts[groups]
            query_width, key_width = int(query_counts.max()), int(key_counts.max())
            if layout.static:
                query_width, key_width = layout.group_size, key_width + -key_width % _KEY_ALIGNMENT

            queries = self._query_indices[
                ragged.concatenate_ranges(self._first_queries[groups], query_counts)
            ]
            query_groups, query_offsets = ragged.get_segment_indices(query_counts)
            outputs[queries] = output_count + query_groups * query_width + query_offsets
            output_count += len(groups) * query_width
            batch.add(
                f"{name}/queries", ragged.pad_packed(queries, query_counts, 0, query_width), layout.group_axis
            )

            first_keys = ragged.get_starts(self._key_counts)[groups]
            keys = self._key_indices[ragged.concatenate_ranges(first_keys, key_counts)]
            local_ranges = self._key_ranges[:, keys] - np.repeat(self._first_queries[groups], key_counts)
            table = np.zeros((3, len(groups), key_width), np.int32)
            table[:, np.arange(key_width) < key_counts[:, None]] = self._key_slots[keys], *local_ranges
            batch.add(f"{name}/keys", table, None, layout.group_axis, layout.key_axis)
        batch.add(f"{layout.name}/outputs", outputs, layout.token_axis)
