"""DeepSpeed behind the few verbs that the loop needs."""

import logging
import math
import os
from typing import Any

import psutil
import torch
import torch.distributed as dist

from vrec.errors import DivergenceError
from vrec.methods.interface import Objective, Schedule
from vrec.model.batch import Batch
from vrec.model.memory import get_free_memory
from vrec.tensors import Tensors
from vrec_platform.compute import ComputeSettings
from vrec_platform.train.execution import can_capture
from vrec_platform.train.host_group import get_host_group
from vrec_platform.train.loss import LossModule
from vrec_platform.train.sharded_state import ShardedState

_LARGEST_BUCKET = 200_000_000
_ACTIVATION_FRACTION = 0.75  # the rest covers padding, the error of an estimate, and fragmentation
_CAPTURED_GRADIENT_COPIES = 3  # inside the graph, in its output buffer, and on the parameters


class Engine:
    """Every method but `peak_bytes` is collective: all workers call it, in the same order."""

    def __init__(
        self, objective: Objective, schedule: Schedule, compute: ComputeSettings, device: torch.device
    ) -> None:
        os.environ["DS_ACCELERATOR"] = device.type  # read on import
        import deepspeed
        from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

        deepspeed.utils.logger.setLevel(logging.WARNING)
        # Otherwise it probes all its optional kernels and compiles one: minutes, and a need for a compiler.
        deepspeed.ops.__compatible_ops__ = {}
        self.device = device
        self._process, self._peak_resident = psutil.Process(), 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        parameters = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
        shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        # DeepSpeed derives its master weights from the bf16 ones. Its cast leaves the fp32 storage intact.
        fp32_weights = {name: p.data for name, p in parameters.items()} if compute.precision == "bf16" else {}
        parameter_count = sum(map(math.prod, shapes.values()))
        self.loss = LossModule(objective, device, capture=can_capture(objective, compute))
        # The first backward pass allocates the parameters' gradients, and ZeRO-2's fp32 partition of them.
        gradient_copies = _CAPTURED_GRADIENT_COPIES if self.loss.capture else 1
        partition_bytes = 4 * parameter_count // dist.get_world_size() if compute.zero_stage == 2 else 0
        self._gradient_bytes = gradient_copies * parameter_count * compute.dtype.itemsize + partition_bytes
        self._adam = _adamw(list(parameters.values()), schedule)
        config = _config(schedule, compute, parameter_count)
        self._engine, *_ = deepspeed.initialize(model=self.loss, optimizer=self._adam, config=config)
        self._engine.train()  # a pretrained backbone arrives in evaluation mode
        if dist.get_world_size() == 1 and isinstance(self._engine.optimizer, BF16_Optimizer):
            self._engine.enable_backward_allreduce = False  # averaging with no one takes a sixth of the time
        self.state = ShardedState(self._engine.optimizer, parameters, shapes)
        self.state.set_master_weights(fp32_weights)
        del fp32_weights  # Free them before allocating the moments.
        self.state.create_moments()

    @property
    def peak_bytes(self) -> int:
        """Of this engine's life, on its GPU or else in its process. Workers outlive engines."""
        return (
            torch.cuda.max_memory_allocated(self.device)
            if self.device.type == "cuda"
            else self._peak_resident
        )

    def run(self, batch: Batch, *, training: bool) -> Tensors:
        """Return each term's sum over `batch`. In training, add to the gradient of all workers' losses."""
        with torch.set_grad_enabled(training):
            loss, sums = self._engine(batch)
        if training:
            if self.device.type == "cpu":  # activations are alive
                self._peak_resident = max(self._peak_resident, self._process.memory_info().rss)
            self._engine.backward(loss, scale_wrt_gas=False)
        return sums

    def get_activation_memory(self) -> int:
        """Return the bytes that a micro-batch's activations may take on the GPU of every worker."""
        free_bytes = torch.tensor(get_free_memory(self.device) - self._gradient_bytes)
        dist.all_reduce(free_bytes, dist.ReduceOp.MIN, group=get_host_group())
        return int(_ACTIVATION_FRACTION * free_bytes)

    def release_memory(self) -> None:
        """Free the graphs and buffers of the passes so far. Later passes create them again."""
        self.loss.release_memory()

    def step(self, learning_rate: float) -> float:
        """Apply the accumulated gradient, and return its norm before clipping."""
        for group in self._engine.optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        if not 0 <= norm < math.inf:  # DeepSpeed reports a norm that is not finite as −1
            raise DivergenceError("the gradient is not finite")
        return norm

    def close(self) -> None:
        self.release_memory()
        self._engine.destroy()


def _adamw(parameters: list[torch.nn.Parameter], schedule: Schedule) -> torch.optim.Adam:
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": schedule.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    kind = torch.optim.AdamW if schedule.decay == "decoupled" else torch.optim.Adam
    return kind([group for group in groups if group["params"]], fused=True)


def _config(schedule: Schedule, compute: ComputeSettings, parameter_count: int) -> dict[str, Any]:
    bucket = min(1024 * (parameter_count // 1024 + 1), _LARGEST_BUCKET)  # the defaults take gigabytes
    return {
        "train_micro_batch_size_per_gpu": 1,  # required, and unused: the loop slices and scales
        "managed_gradient_accumulation": False,
        "gradient_clipping": schedule.max_gradient_norm,
        "bf16": {"enabled": compute.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own needs a C++ compiler
        "zero_optimization": {
            "stage": compute.zero_stage,
            "offload_optimizer": {
                "device": "cpu" if compute.offload_optimizer else "none",
                "pin_memory": compute.device == "cuda",
            },
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        },
    }
