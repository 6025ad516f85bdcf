"""Kinds of row on which a method may do very differently."""

import math

from torch import Tensor

from vrec.tensors import PAD, Tensors

POPULAR_SHARE = 0.2


def slices(rows: Tensors, popularity: Tensor) -> Tensors:
    """Which `rows` are in each slice that has any. `popularity` counts each item as a training target."""
    # Equal counts fall on one side, so that no slice depends on the order of the catalogue.
    least = popularity.topk(math.ceil(POPULAR_SHARE * len(popularity))).values[-1].clamp(min=1)
    popular, lengths = popularity[rows["target"]] >= least, (rows["history"] != PAD).sum(1)
    masks = {
        "same_time": rows["tied"] == 1,
        "later": rows["tied"] == 0,
        "popular": popular,
        "tail": ~popular,
        "history_1_to_2": lengths <= 2,
        "history_3_to_9": (lengths > 2) & (lengths < 10),
        "history_from_10": lengths >= 10,
    }
    return {name: mask for name, mask in masks.items() if mask.any()}
