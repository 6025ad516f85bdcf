"""Which of compilation and CUDA graphs a training configuration allows."""

import logging

import torch
import torch.distributed as dist

from vrec.methods.interface import Objective
from vrec.model.backbone import COMPILE_BACKEND, Backbone, Execution
from vrec.model.layers import can_compile
from vrec_platform.compute import ComputeSettings
from vrec_platform.train.host_group import get_host_group

logger = logging.getLogger(__name__)


def configure_execution(objective: Objective, compute: ComputeSettings) -> None:
    """Set how the passes of `objective` run. All workers call it before they estimate costs."""
    if compute.activation_checkpointing:
        objective.checkpoint_activations()
    backbones = [module for module in objective.modules() if isinstance(module, Backbone)]
    if compute.device != "cuda" or not backbones:
        return
    # Eager layers need smaller micro-batches, and all workers must choose the same ones.
    compiles = torch.tensor(int(compute.zero_stage < 3 and can_compile("cuda", COMPILE_BACKEND)))
    dist.all_reduce(compiles, dist.ReduceOp.MIN, group=get_host_group())
    for backbone in backbones:
        # The engine captures whole training passes, and its validation passes are too large to need graphs.
        backbone.execution = Execution(static=True, compile_backend=COMPILE_BACKEND if compiles else None)


def can_capture(objective: Objective, compute: ComputeSettings) -> bool:
    """Return whether training can replay CUDA graphs, and log why a setting prevents it."""
    if compute.device != "cuda" or not objective.HAS_STATIC_SHAPES:
        return False
    if compute.zero_stage == 3:
        logger.warning("train.zero_stage=3 gathers weights in hooks, so nothing is compiled or captured.")
        return False
    if compute.offload_optimizer:
        logger.warning("train.offload_optimizer=true saves GPU memory, so passes run without CUDA graphs.")
        return False
    return True
