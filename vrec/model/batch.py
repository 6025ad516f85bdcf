"""A collated batch, whose named axes can be padded with zeros to one of a few static shapes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vrec.tensors import Tensors

type Sizes = dict[str, int]
type Shapes = dict[str, tuple[int, ...]]

MAX_BUCKET_COUNT = 16
_MAX_PADDING_RATIO = 1.25
_TOKEN_HEADROOM, INDEX_HEADROOM = 1.06, 1.4
_INDEX_ALIGNMENT = 16


@dataclass(frozen=True)
class Axis:
    """An axis whose length is `multiple` times the size called `name`. Equal names are padded equally."""

    name: str
    multiple: int = 1


ROWS = Axis("rows")


class Batch:
    """Host tensors by name. Zeros that are appended along a named axis change no result of a real row."""

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.tensors = tensors or {}
        self._axes: dict[str, tuple[Axis | None, ...]] = {}
        self._token_axes: list[Axis] = []

    def add(self, name: str, values: np.ndarray | Tensor, *axes: Axis | None) -> None:
        """Add a tensor. `axes` names its leading axes; those that are None or omitted have a fixed length."""
        self.tensors[name], self._axes[name] = torch.as_tensor(values), axes

    def add_token_axis(self, axis: Axis) -> None:
        """Record that one backbone pass processes the tokens along `axis`."""
        self._token_axes.append(axis)

    def to(self, device: torch.device) -> Tensors:
        """Start copying the tensors to `device`, without waiting for its queued work."""
        return {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}

    @property
    def token_size_names(self) -> set[str]:
        return {axis.name for axis in self._token_axes}

    def get_sizes(self) -> Sizes:
        """Return the smallest sizes that hold every tensor."""
        sizes: Sizes = {}
        for name, axes in self._axes.items():
            for axis, length in zip(axes, self.tensors[name].shape, strict=False):
                if axis is not None:
                    sizes[axis.name] = max(sizes.get(axis.name, 0), math.ceil(length / axis.multiple))
        return sizes

    def get_shapes(self, sizes: Sizes) -> Shapes:
        """Return the shape of each tensor after padding to `sizes`."""
        shapes = {}
        for name, tensor in self.tensors.items():
            shape = list(tensor.shape)
            for index, axis in enumerate(self._axes.get(name, ())):
                if axis is not None:
                    shape[index] = sizes[axis.name] * axis.multiple
            shapes[name] = tuple(shape)
        return shapes

    def count_tokens(self, sizes: Sizes) -> int:
        """Return the tokens that the backbone processes after padding to `sizes`."""
        return sum(sizes[axis.name] * axis.multiple for axis in self._token_axes)


class ShapeBuckets:
    """The sizes that batches are padded to. They are chosen as the batches arrive, so they suit any data."""

    def __init__(self) -> None:
        self.buckets: list[Sizes] = []
        self._largest: Sizes = {}

    def select(self, batch: Batch) -> Sizes | None:
        """Return the sizes to pad `batch` to, or None if MAX_BUCKET_COUNT buckets exist and none holds it."""
        sizes = batch.get_sizes()
        self._largest = {name: max(size, self._largest.get(name, 0)) for name, size in sizes.items()}
        large_enough = [
            bucket for bucket in self.buckets if all(size <= bucket[name] for name, size in sizes.items())
        ]
        smallest = min(large_enough, key=batch.count_tokens, default=None)
        if len(self.buckets) == MAX_BUCKET_COUNT:
            return smallest
        if smallest and batch.count_tokens(smallest) <= _MAX_PADDING_RATIO * batch.count_tokens(sizes):
            return smallest
        self.buckets.append({name: self._add_headroom(batch, name, size) for name, size in sizes.items()})
        return self.buckets[-1]

    def _add_headroom(self, batch: Batch, name: str, size: int) -> int:
        """Padded tokens cost arithmetic in every layer. Other padding is cheap, and saves buckets."""
        if name in batch.token_size_names:
            return math.ceil(size * _TOKEN_HEADROOM)
        return _INDEX_ALIGNMENT * math.ceil(size * INDEX_HEADROOM / _INDEX_ALIGNMENT)


def copy_padded(source: Tensor, target: Tensor) -> Tensor:
    """Copy `source` into the leading corner of `target`, zero the rest, and return `target`."""
    if source.shape != target.shape:
        target.zero_()
    target[tuple(map(slice, source.shape))].copy_(source, non_blocking=True)
    return target
