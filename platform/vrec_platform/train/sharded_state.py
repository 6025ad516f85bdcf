"""Import and export of the fp32 master weights and Adam moments that ZeRO partitions across ranks.

Files hold complete tensors, so they do not depend on the worker count or the ZeRO stage. Processes hold
only their own shards, and one chunk in transit.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vrec.tensors import Tensors
from vrec_platform.storage import StorageError
from vrec_platform.tensor_file import CHUNK_BYTES, ChunkedTensor, TensorFileReader, sort_by_file_order
from vrec_platform.train.host_group import all_gather_values, get_host_group

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedState:
    """Views of a DeepSpeed optimizer's state. A `moment` of None selects the master weights."""

    def __init__(
        self, zero_optimizer: Any, parameters: Mapping[str, Any], shapes: dict[str, tuple[int, ...]]
    ) -> None:
        """Collective. `shapes` are those of the trainable `parameters` before ZeRO-3 released them."""
        self._zero_optimizer, self._parameters, self._shapes = zero_optimizer, parameters, shapes
        self._is_stage_3 = hasattr(zero_optimizer, "fp32_partitioned_groups_flat")
        # For each rank, the range of each flattened parameter that it owns. Ranges ascend with the rank.
        self._ranges = all_gather_values({name: self._get_local_range(name) for name in parameters})

    @property
    def weight_bytes(self) -> int:
        """The size of the complete master weights."""
        return sum(map(math.prod, self._shapes.values())) * torch.float32.itemsize

    def create_moments(self) -> None:
        """Allocate zero moments. Left to its first step, DeepSpeed links only the first parameter group's."""
        zero, adam = self._zero_optimizer, self._zero_optimizer.optimizer
        partitions = [partition for group in adam.param_groups for partition in group["params"]]
        for partition in zero.fp32_partitioned_groups_flat if self._is_stage_3 else partitions:
            zeros = {moment: torch.zeros_like(partition) for moment in MOMENTS}
            adam.state[partition] = zeros | {"step": torch.zeros((), device=partition.device)}
        if not self._is_stage_3:
            zero._lazy_init_hp_params_optimizer_state()

    def set_master_weights(self, weights: Tensors) -> None:
        """Copy this rank's shards from the complete `weights`."""
        for name, weight in weights.items():
            if local_range := self._get_local_range(name):
                self._get_shard(name, None).copy_(weight.flatten()[local_range.start : local_range.stop])

    def load_moments(self, reader: TensorFileReader, step_count: int) -> None:
        """Read this rank's shards of the moments that `gather` exported after `step_count` steps."""
        for moment in MOMENTS:
            for name in self._parameters:
                if local_range := self._get_local_range(name):
                    reader.read_into(f"{moment}/{name}", self._get_shard(name, moment), local_range.start)
        for state in self._zero_optimizer.optimizer.state.values():
            state["step"].fill_(step_count)

    @contextmanager
    def gather(self, destination_rank: int, *, include_moments: bool) -> Iterator[dict[str, ChunkedTensor]]:
        """Collective. Yield the complete tensors, which `destination_rank` may serialize inside the block.

        Weights have their parameters' names, and moments are named `moment/name`. Other ranks send their
        shards when they leave the block.
        """
        tensors = {
            f"{moment}/{name}" if moment else name: ChunkedTensor(
                torch.float32, shape, self._transfer_chunks(name, moment, destination_rank)
            )
            for moment in ((None, *MOMENTS) if include_moments else (None,))
            for name, shape in self._shapes.items()
        }
        try:
            yield tensors
        except StorageError:
            _drain_chunks(tensors)  # Unblock the senders, so that they can learn of the error.
            raise
        _drain_chunks(tensors)

    def _transfer_chunks(self, name: str, moment: str | None, destination_rank: int) -> Iterator[Tensor]:
        rank, chunk_size = dist.get_rank(), CHUNK_BYTES // torch.float32.itemsize
        for owner_rank, ranges in enumerate(self._ranges):
            shard_size = len(ranges[name])
            for start in range(0, shard_size, chunk_size):
                if rank == owner_rank:
                    chunk = self._get_shard(name, moment)[start : start + chunk_size].cpu()
                    if rank == destination_rank:
                        yield chunk
                    else:
                        dist.send(chunk, destination_rank, group=get_host_group())
                elif rank == destination_rank:
                    chunk = torch.empty(min(chunk_size, shard_size - start), dtype=torch.float32)
                    dist.recv(chunk, owner_rank, group=get_host_group())
                    yield chunk

    def _get_local_range(self, name: str) -> range:
        parameter = self._parameters[name]
        if self._is_stage_3:  # Partitions have equal sizes, so the last ones include padding.
            start = dist.get_rank() * (partition_size := parameter.partition_numel())
            return range(start, min(start + partition_size, parameter.ds_numel))
        if parameter._hp_mapping is None:
            return range(0)
        address = parameter._hp_mapping.lp_fragment_address
        return range(address.start, address.start + address.numel)

    def _get_shard(self, name: str, moment: str | None) -> Tensor:
        """Return a flat view. DeepSpeed's public accessors copy to the GPU, or communicate through NCCL."""
        parameter = self._parameters[name]
        if self._is_stage_3:
            shard, _ = self._zero_optimizer._get_fp32_opt_state_partition(parameter, False, moment)
            return shard.detach()[: len(self._get_local_range(name))]
        return parameter._hp_mapping.get_hp_fragment(moment).detach()


def _drain_chunks(tensors: dict[str, ChunkedTensor]) -> None:
    for name in sort_by_file_order(tensors):
        for _ in tensors[name].chunks:
            pass
