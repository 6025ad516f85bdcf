"""The memory that stage 2 takes in the product's DeepSpeed engine, under each setting that saves some.

python experiments/benchmarks/memory.py [--json] [options]
"""

import argparse
from typing import Any

import torch
from meters import in_a_new_process, tensor_bytes
from workload import Workload, parser, report, say, stage_two

from vrec_platform.train.batches import epoch_batches
from vrec_platform.train.engine import Engine
from vrec_platform.train.execution import configure_execution
from vrec_platform.train.gradient_accumulation import BatchRunner, LossAccumulator

_LORA, _CHECKPOINTING = {"lora": {"rank": 16}}, {"activation_checkpointing": True}
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "default": ({}, {}),
    "checkpointing": ({}, _CHECKPOINTING),
    "lora": (_LORA, {}),
    "lora_and_checkpointing": (_LORA, _CHECKPOINTING),
}
_ON_A_GPU = {"offload_and_checkpointing": ({}, _CHECKPOINTING | {"offload_optimizer": True})}


def measure(workload: Workload) -> dict[str, Any]:
    settings = SETTINGS | (_ON_A_GPU if workload.device.type == "cuda" else {})
    return {
        name: in_a_new_process(_mebibytes, workload.options, name, *changes)
        for name, changes in settings.items()
    }


def _mebibytes(
    options: argparse.Namespace, name: str, model: dict[str, Any], train: dict[str, Any]
) -> dict[str, float]:
    say(f"Measuring {name}")
    workload = Workload(options)
    rows, device = options.train_rows, workload.device
    compute = workload.compute.model_copy(update=train | {"micro_batch_size": rows})
    parts: list[Any] = []

    def start() -> None:
        objective = stage_two(workload.untuned(**model))
        configure_execution(objective, compute)
        runner = BatchRunner(workload.rows("train"), objective, compute, chained=False)
        parts.extend([runner, Engine(objective, workload.method.joint, compute, device)])
        step()

    def step() -> None:
        runner, engine = parts
        indices = epoch_batches(torch.arange(runner.size), rows, 0, 0)[0]
        runner.collate(engine, indices, training=True).run(engine, LossAccumulator({}))
        engine.step(0.0)

    _, held = tensor_bytes(start, device)
    added, _ = tensor_bytes(step, device)
    return {"between_updates": held / 2**20, "peak": (held + added) / 2**20}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--train-rows", type=int, default=16, help="rows in the one micro-batch")
    report(measure, options.parse_args())
