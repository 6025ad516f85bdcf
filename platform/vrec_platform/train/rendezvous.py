"""Forming the workers' process group on one machine.

Ray Train's rendezvous listens on every interface and asks DNS for its peers' names. A file needs neither.
Ray Train's controller imports this module, so only the function that runs in workers imports torch.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray.train
from ray.train.backend import Backend, BackendConfig

_TIMEOUT = timedelta(minutes=30)  # The default of Ray Train's TorchConfig.


@dataclass
class OneMachineConfig(BackendConfig):
    file: str
    backend: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _OneMachineBackend


class _OneMachineBackend(Backend):
    share_cuda_visible_devices = True  # NCCL must see its neighbours' GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_join, backend_config)


def _join(config: OneMachineConfig) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, worker_count = context.get_world_rank(), context.get_world_size()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(worker_count))  # DeepSpeed reads these.
    dist.init_process_group(
        config.backend,
        store=dist.FileStore(config.file, worker_count),
        rank=rank,
        world_size=worker_count,
        timeout=_TIMEOUT,
    )
