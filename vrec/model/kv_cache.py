"""The keys and values of one batch. A token is stored once, however many rows or beams attend to it."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_CAPACITY = 2048
_GROWTH_FACTOR = 1.5


class LayerCache(NamedTuple):
    """What one layer receives: tensors [tokens, key heads, head width] that precede the pass's own."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    slots: Tensor | None  # if given, each tuple holds one buffer, and the pass writes its tokens there

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return all keys and values, including those of this pass."""
        if self.slots is None:
            return torch.cat([*self.keys, keys]), torch.cat([*self.values, values])
        return self.keys[0].index_copy_(0, self.slots, keys), self.values[0].index_copy_(
            0, self.slots, values
        )


class KeyValueCache(ABC):
    @abstractmethod
    def begin_pass(self, slots: Tensor) -> Tensor | None:
        """Start a pass that writes `slots` [N]. Return each slot's row in the keys, if it differs."""

    @abstractmethod
    def get_layer(self, layer_index: int) -> LayerCache: ...

    def append(self, layer_index: int, keys: Tensor, values: Tensor) -> None:  # noqa: B027
        """Keep the keys and values that a layer computed in this pass."""


class TrainingCache(KeyValueCache):
    """Immutable blocks, one for each pass, through which gradients flow and which can be recomputed."""

    def __init__(self, layer_count: int, padding: Tensor) -> None:
        """`padding` [2, key heads, head width] is the first block, which slot 0 refers to."""
        self._layers = [LayerCache((padding,), (padding,), None)] * layer_count
        self._locations = torch.zeros(len(padding), dtype=torch.long, device=padding.device)

    def begin_pass(self, slots: Tensor) -> Tensor:
        # Slots count real tokens only, whereas blocks include their padding.
        rows = len(self._locations) + torch.arange(len(slots), device=slots.device)
        self._locations = torch.cat([self._locations, rows]).scatter(0, slots, rows)
        return self._locations

    def get_layer(self, layer_index: int) -> LayerCache:
        return self._layers[layer_index]

    def append(self, layer_index: int, keys: Tensor, values: Tensor) -> None:
        layer = self._layers[layer_index]
        self._layers[layer_index] = LayerCache((*layer.keys, keys), (*layer.values, values), None)


class CacheBuffers:
    """Preallocated slots for every layer. Their addresses stay fixed until they grow."""

    def __init__(self, layer_count: int, padding: Tensor) -> None:
        self.keys, self.values = [padding] * layer_count, [padding] * layer_count
        self._capacity = 0

    def reserve(self, slot_count: int) -> bool:
        """Make room for `slot_count` slots, and return whether the buffers moved."""
        if slot_count <= self._capacity:
            return False
        self._capacity = max(_MIN_CAPACITY, int(slot_count * _GROWTH_FACTOR))
        for buffers in (self.keys, self.values):
            for index, buffer in enumerate(buffers):
                buffers[index] = buffer.new_empty(self._capacity, *buffer.shape[1:])
                buffers[index][: len(buffer)] = buffer
        return True


class InferenceCache(KeyValueCache):
    """One batch's use of `buffers`, which its passes write in place."""

    def __init__(self, buffers: CacheBuffers) -> None:
        self.buffers = buffers
        self._slot_count = 1
        self._slots: Tensor | None = None

    def reserve(self, token_count: int) -> bool:
        """Make room for `token_count` more tokens, and return whether the buffers moved."""
        self._slot_count += token_count
        return self.buffers.reserve(self._slot_count)

    def begin_pass(self, slots: Tensor) -> None:
        self._slots = slots

    def get_layer(self, layer_index: int) -> LayerCache:
        return LayerCache((self.buffers.keys[layer_index],), (self.buffers.values[layer_index],), self._slots)
