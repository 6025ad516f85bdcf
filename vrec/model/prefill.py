"""The first pass of a batch: its texts as a prefix tree, in which rows share their common tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vrec.model.backbone import Backbone
from vrec.model.batch import ROWS, Axis, Batch
from vrec.model.kv_cache import KeyValueCache
from vrec.model.token_tree import PassLayout, PassTokens, TokenTree, get_order
from vrec.tensors import PAD, Tensors, section

_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 8, 64


@dataclass(frozen=True)
class RowTree:
    """A `TokenTree`, and where each of the B rows ends in it."""

    tree: TokenTree
    ranks: np.ndarray  # [B], each row's index in depth-first order
    lengths: np.ndarray  # [B], also the position of the row's next token


def get_prefill_layout(max_length: int, *, static: bool) -> PassLayout:
    group_size = _MAX_GROUP_SIZE if static else min(max(max_length // 3, _MIN_GROUP_SIZE), _MAX_GROUP_SIZE)
    token_axis, group_axis = Axis("prompt_groups", group_size), Axis("prompt_groups")
    return PassLayout("prompt", group_size, token_axis, group_axis, Axis("prompt_keys"), static)


def add_prefill(batch: Batch, texts: np.ndarray, backbone: Backbone, row_axis: Axis = ROWS) -> RowTree:
    """Add the pass over `texts` [B, any], each followed by PAD, to `batch`."""
    row_count, max_length = texts.shape
    # Sorting by bytes makes rows with a common prefix adjacent.
    as_bytes = np.ascontiguousarray(texts).view(f"V{texts.itemsize * max_length}")[:, 0]
    sorted_rows = as_bytes.argsort(kind="stable")
    ranks, sorted_texts = sorted_rows.argsort(), texts[sorted_rows]
    is_shared = np.zeros(texts.shape, bool)
    is_shared[1:] = np.logical_and.accumulate(sorted_texts[1:] == sorted_texts[:-1], axis=1)
    is_new = ~is_shared & (sorted_texts != PAD)
    first_ranks, positions = is_new.nonzero()
    backbone.require_positions(positions)

    # A token belongs to the rows from its first up to the next one that does not share it.
    boundaries = np.full((row_count + 1, max_length), row_count)
    boundaries[:-1] = np.where(is_shared, row_count, np.arange(row_count)[:, None])
    end_ranks = np.minimum.accumulate(boundaries[::-1])[::-1][first_ranks + 1, positions]
    token_indices = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(texts.shape) - 1, 0))
    lengths = (texts != PAD).sum(1)

    layout = get_prefill_layout(max_length, static=backbone.execution.static)
    batch.add("prompt_tokens", sorted_texts[is_new].astype(np.int64), layout.token_axis)
    batch.add("prompt_rank_ranges", np.stack([first_ranks, end_ranks]), None, layout.token_axis)
    batch.add("row_ranks", ranks, row_axis)
    batch.add("last_prompt_tokens", token_indices[ranks, lengths - 1], row_axis)
    tokens = PassTokens(positions, get_order(first_ranks, 0, positions), get_order(end_ranks, 0, 0))
    return RowTree(TokenTree().add_pass(batch, tokens, layout), ranks, lengths)


def run_prefill(tensors: Tensors, backbone: Backbone) -> tuple[Tensor, KeyValueCache]:
    """Return the final states [N, d] of the pass that `add_prefill` added, and the new cache."""
    embeddings = backbone.embed(tensors["prompt_tokens"])
    cache = backbone.create_cache(embeddings)
    return backbone(embeddings, section(tensors, "prompt"), cache), cache


def build_prompt_mask(tensors: Tensors) -> Tensor:
    """Return whether each prompt token belongs to each row, [B, N]. A padded row copies one real row."""
    first_ranks, end_ranks = tensors["prompt_rank_ranges"]
    ranks = tensors["row_ranks"][:, None]
    return (first_ranks <= ranks) & (ranks < end_ranks)


def compute_mean_states(texts: np.ndarray, backbone: Backbone) -> Tensor:
    """Return the mean final state [B, d] of each of `texts`, which are followed by PAD."""
    batch = Batch()
    add_prefill(batch, texts[:, : (texts != PAD).sum(1).max()], backbone)
    tensors = batch.to(backbone.device)
    mask = build_prompt_mask(tensors).to(torch.float32)
    return (mask / mask.sum(1, keepdim=True)) @ run_prefill(tensors, backbone)[0].float()
