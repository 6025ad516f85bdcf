"""How a run uses its machines. Apart from precision, none of it changes what is learnt."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from pydantic import Field
from torch import nn

from vrec.settings import Settings
from vrec_platform.heap import keep_freed_memory


class ComputeSettings(Settings):
    workers: int = Field(1, ge=1, le=1024)
    """Data-parallel processes for training, collection and evaluation; one GPU each, if there are GPUs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if the cluster has any."""
    threads: int | None = Field(None, ge=1)
    """CPU cores for each worker. Unset: an equal share, up to 16 on a CPU and 4 beside a GPU."""
    parameters_per_thread: int | None = Field(None, ge=0)
    """CPU training uses a thread for this many parameters. Unset: 2²⁰, or 0 (all) if `threads` is set."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on GPUs and fp32 on a CPU. Master weights and stored weights are always fp32."""
    zero_stage: int = Field(1, ge=1, le=3)
    """ZeRO shards the optimiser's state (1), gradients too (2), and weights too (3)."""
    micro_batch_size: int | None = Field(None, ge=1)
    """The most rows in one forward pass of one worker. Unset: as many as fit a fixed memory budget."""
    activation_checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    offload_optimizer: bool = False
    """Keep master weights and AdamW's moments in the host's memory, and update them there."""
    checkpoint_seconds: float = Field(120, ge=0)
    """Time between checkpoints; longer where writing them would take over 5% of the time. 0: every update."""
    keep_checkpoints: int = Field(2, ge=1)
    """Checkpoints kept for an unfinished stage. A finished stage keeps none."""
    restarts: int = Field(3, ge=0)
    """How often a stage goes on from its checkpoint after a worker dies."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def claim_device(self) -> torch.device:
        """In a worker: keep to its share of the cores, and name its device."""
        torch.set_num_threads(self.threads or 1)
        if self.device != "cuda":
            keep_freed_memory()
        return (
            torch.device("cuda", torch.cuda.current_device())
            if self.device == "cuda"
            else torch.device("cpu")
        )

    @contextmanager
    def limit_threads_by_model_size(self) -> Iterator[None]:
        """On exit, lower torch's thread count to what the modules that were built in the block can use.

        A small model's operators take less time than waking another thread does.
        """
        sizes: dict[tuple[int, str], int] = {}

        def record_size(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            sizes[id(module), name] = parameter.numel()

        with nn.modules.module.register_module_parameter_registration_hook(record_size):
            yield
        if self.device != "cuda" and self.parameters_per_thread and sizes:
            useful_count = math.ceil(sum(sizes.values()) / self.parameters_per_thread)
            torch.set_num_threads(max(1, min(useful_count, self.threads or 1)))
