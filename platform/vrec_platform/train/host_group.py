"""Communication between ranks on the CPU, for every wait whose duration depends on storage or on one rank.

NCCL aborts a collective after ten minutes, and reading its result synchronizes the GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from vrec_platform.storage import StorageError

_TIMEOUT = timedelta(hours=24)  # A dead rank is detected by its closed connection, not by this timeout.


def get_host_group() -> Any:
    """Return a gloo group of all ranks. The first call in a process group is collective."""
    return _create_host_group(dist.group.WORLD)


def broadcast_integers(*values: int) -> list[int]:
    """Return rank 0's `values` on every rank."""
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    dist.broadcast(tensor, src=0, group=get_host_group())
    return tensor.tolist()


def all_gather_values[Value](value: Value) -> list[Value]:
    """Return every rank's picklable `value`, in rank order."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group=get_host_group())
    return values


@contextmanager
def synchronize_storage_errors() -> Iterator[None]:
    """Wait for all ranks to leave the block. If any raised `StorageError`, raise it on all."""
    try:
        yield
    except StorageError as error:
        all_gather_values(str(error))
        raise
    for message in all_gather_values(""):
        if message:
            raise StorageError(message)


@cache
def _create_host_group(world_group: object) -> Any:
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)
