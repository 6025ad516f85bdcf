"""Reductions on the device over values that are labelled with a segment index."""

from torch import Tensor


def segment_sum(values: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    return values.new_zeros(segment_count).index_add(0, segments, values)


def segment_max(values: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    """Return the largest value of each segment, or 0 for an empty segment."""
    return values.new_zeros(segment_count).scatter_reduce(0, segments, values, "amax", include_self=False)


def segment_log_softmax(logits: Tensor, segments: Tensor, segment_count: int) -> Tensor:
    shifted = logits - segment_max(logits.detach(), segments, segment_count).index_select(0, segments)
    return shifted - segment_sum(shifted.exp(), segments, segment_count).log().index_select(0, segments)
