"""Masked attention of packed tokens, as groups of queries that gather the keys they share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vrec.tensors import Tensors, lines_of

# cuDNN's kernel is excluded: it builds a plan for each new shape, and large passes of a search all differ.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionBucket(NamedTuple):
    """G groups of equal size. Indices count (token, head) pairs.

    The query heads that share a key head become extra queries, because fused kernels take either a mask or
    grouped heads.
    """

    query_indices: Tensor  # [G, key heads, Q × heads for each key head]
    key_indices: Tensor  # [G, key heads, S]
    bias: Tensor  # [G, 1, Q × heads for each key head, S]


class AttentionMetadata(NamedTuple):
    """What all layers of one pass share."""

    buckets: tuple[AttentionBucket, ...]
    output_indices: Tensor  # [N, heads], into the buckets' concatenated results


def build_attention_metadata(
    indices: Tensors, locations: Tensor | None, head_count: int, key_head_count: int, dtype: torch.dtype
) -> AttentionMetadata:
    """Expand the `indices` of one pass, from `TokenTree.add_pass`, into gather indices and masks.

    Args:
        locations: The row of the cached keys that holds each slot, or None if it is the slot itself.
    """
    slots, repeats = indices["slots"], head_count // key_head_count
    heads = torch.arange(head_count, device=slots.device)
    buckets, results, result_count = [], [], 0
    for index in range(sum(name.endswith("/queries") for name in indices)):
        queries = indices[f"bucket_{index}/queries"]
        key_slots, first_queries, end_queries = indices[f"bucket_{index}/keys"].long()[:, :, None]
        group_count, group_size = queries.shape
        offsets = torch.arange(group_size, device=slots.device)[:, None]
        mask = ((first_queries <= offsets) & (offsets < end_queries)) | (key_slots == slots[queries, None])
        mask = mask | ~mask.any(2, keepdim=True)  # a padded query without keys would give NaN
        key_rows = key_slots if locations is None else locations[key_slots]
        buckets.append(
            AttentionBucket(
                (queries[:, None] * head_count + heads[:, None]).view(group_count, key_head_count, -1),
                key_rows * key_head_count + heads[:key_head_count, None],
                torch.where(mask, 0.0, -torch.inf).to(dtype).repeat(1, repeats, 1)[:, None],
            )
        )
        size = queries.numel() * head_count
        result_indices = torch.arange(result_count, result_count + size, device=slots.device)
        results.append(result_indices.view(group_count, head_count, group_size).mT.flatten(0, 1))
        result_count += size
    return AttentionMetadata(tuple(buckets), torch.cat(results).index_select(0, indices["outputs"]))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, scale: float | None
) -> Tensor:
    """Return [N, heads, head width] from such `queries` and `keys` [tokens, key heads, head width]."""
    queries, keys, values = (tensor.flatten(0, 1) for tensor in (queries, keys, values))
    results = [
        _attend_groups(
            lines_of(queries, bucket.query_indices),
            _gather_shared(keys, bucket.key_indices),
            _gather_shared(values, bucket.key_indices),
            bucket.bias,
            scale,
        ).flatten(0, 2)
        for bucket in metadata.buckets
    ]
    return lines_of(torch.cat(results) if len(results) > 1 else results[0], metadata.output_indices)


def _gather_shared(matrix: Tensor, indices: Tensor) -> Tensor:
    """Gather rows that many groups read. CUDA sums their gradients atomically, which bf16 would round."""
    if matrix.is_cuda and matrix.requires_grad:
        return lines_of(matrix.float(), indices).to(matrix.dtype)
    return lines_of(matrix, indices)


def _attend_groups(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float | None
) -> Tensor:
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        # A CPU's fused kernel does not use bf16 matrix multiplication, and takes 2 to 3 times as long.
        scores = torch.add(bias, queries @ keys.mT, alpha=scale or keys.shape[-1] ** -0.5)
        return scores.softmax(-1) @ values
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
