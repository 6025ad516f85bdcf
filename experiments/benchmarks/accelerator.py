"""Updates and search at Qwen2.5-1.5B's shape, against the released procedure and through DeepSpeed.

python experiments/benchmarks/accelerator.py [--json] [options]

It needs no Ray, and only the tokenizer of --backbone. Without a GPU it rehearses every step on a tiny shape.
"""

import gc
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from baselines import BEAMS, Baseline
from meters import seconds, seconds_with_room
from torch import Tensor
from workload import QWEN_SHAPE, BareLoop, Workload, adamw, parser, report, say, stage_two

from vrec.data.chains import inference_order
from vrec.inference import rows_at_once
from vrec.model.reasoner import Reasoner
from vrec.tensors import moved, take
from vrec_platform.train.batches import epoch_batches
from vrec_platform.train.engine import Engine
from vrec_platform.train.execution import configure_execution
from vrec_platform.train.gradient_accumulation import LossAccumulator

_REHEARSAL_SHAPE = QWEN_SHAPE | {
    "vocab_size": 512,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
}
_PEAK_BF16_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


def time_each(
    work: Callable[[Tensor], object], batches: Sequence[Tensor], device: torch.device
) -> list[float]:
    """Return the seconds for each batch, in the pass that follows those which compile and capture."""
    for batch in (*batches, *batches):
        work(batch)
    return [seconds(partial(work, batch), device) for batch in batches]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def draw_batches(workload: Workload, row_count: int, count: int) -> Sequence[Tensor]:
    """Rows are shuffled singly, as in the paper's recipes, so few share a prefix. A rehearsal takes few."""
    if workload.device.type == "cpu":
        row_count, count = row_count // 8, 1
    return epoch_batches(torch.arange(len(workload.rows("train")["target"])), row_count, 0, 0)[:count]


def measure_updates(workload: Workload, model: Reasoner, row_count: int) -> dict[str, Any]:
    """The released procedure gets its best micro-batch size, and is spared the optimiser."""
    device, rows, baseline = workload.device, workload.rows("train"), Baseline(model)
    batches = draw_batches(workload, row_count, workload.options.rounds)

    def run_released(indices: Tensor, size: int) -> None:
        for part in indices.split(size):
            baseline.loss(moved(take(rows, part), device)).backward()
        model.zero_grad()

    def time_row(size: int) -> float:
        work = partial(run_released, batches[0][:32], size)
        return min(seconds_with_room(work, device) for _ in range(2))

    size = min((size for size in (8, 16, 32) if size <= row_count), key=time_row)
    released = [seconds(partial(run_released, batch, size), device) for batch in batches]
    model.zero_grad()
    free_memory()

    objective = stage_two(model)
    loop = BareLoop(workload.create_runner(objective, chained=False), objective, adamw(model), capture=True)
    ours = time_each(loop.update, batches, device)
    return {
        "speedup": sum(released) / sum(ours),
        "milliseconds": 1000 * statistics.fmean(ours),
        "released_milliseconds": 1000 * statistics.fmean(released),
        "released_micro_batch_size": size,
        "compile_failure": (compiler := model.backbone.runtime.compiler) and compiler.failure,
        "capture_failure": loop.loss.graphs.failure,
    }


def measure_search(workload: Workload, model: Reasoner) -> dict[str, Any]:
    device, valid, recommender = workload.device, workload.rows("valid"), workload.recommender(model)
    size = rows_at_once(None, "cuda") if device.type == "cuda" else 2
    users = torch.randperm(len(valid["target"]), generator=torch.Generator().manual_seed(0))[: 2 * size]
    batches = users[inference_order(take(valid, users))].split(size)

    def rank(indices: Tensor) -> None:
        recommender.rank(valid["history"][indices].to(device), BEAMS)

    batched, single = time_each(rank, batches, device), time_each(rank, users[:16].split(1), device)
    runtime = recommender.model.backbone.runtime
    return {
        "batched_milliseconds_per_user": 1000 * sum(batched) / len(users),
        "one_user_milliseconds": 1000 * statistics.median(single),
        "compile_failure": runtime.compiler and runtime.compiler.failure,
        "capture_failure": runtime.graphs.failure,
    }


def measure_engine(workload: Workload, model: Reasoner) -> dict[str, Any]:
    """Model FLOPs are 6 for each weight of a matrix and each real token that passes through it."""
    device, objective = workload.device, stage_two(model)
    layer_weights = sum(p.numel() for p in model.backbone.decoder.layers.parameters() if p.ndim == 2)
    configure_execution(objective, workload.compute)
    runner = workload.create_runner(objective, chained=False)
    schedule = workload.method.joint
    engine = Engine(objective, schedule, workload.compute, device)
    batches, flops = draw_batches(workload, 128, 2 * workload.options.rounds), 0
    for batch in batches:
        tensors = objective.collate(take(runner.rows, batch)).tensors
        token_count = sum(len(slots) for name, slots in tensors.items() if name.endswith("/slots"))
        flops += 6 * (
            layer_weights * token_count + model.token_head.weight.numel() * len(tensors["choice_states"])
        )

    def run_updates(_: object) -> None:
        collated = (runner.collate(engine, batch, training=True) for batch in batches)
        next_batch, losses = next(collated), LossAccumulator(objective.coefficients)
        while next_batch is not None:
            next_batch.run(engine, losses)
            next_batch = next(collated, None)
            engine.step(0.0)

    (total_seconds,) = time_each(run_updates, [torch.empty(0)], device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    peak = next((peak for prefix, peak in _PEAK_BF16_FLOPS.items() if prefix in name), None)
    results = {
        "milliseconds": 1000 * total_seconds / len(batches),
        "teraflops_per_second": flops / total_seconds / 1e12,
        "model_flop_utilisation": peak and flops / total_seconds / peak,
        "peak_memory_gib": engine.peak_bytes / 2**30,
        "capture_failure": engine.loss.graphs.failure,
    }
    engine.close()
    return results


def measure(workload: Workload) -> dict[str, Any]:
    on_gpu = workload.device.type == "cuda"
    torch.backends.cuda.enable_cudnn_sdp(False)  # its plan for each new shape would slow only the baseline
    model = workload.placed(workload.untuned(shape=QWEN_SHAPE if on_gpu else _REHEARSAL_SHAPE))
    model.backbone.execution = replace(model.backbone.execution, static=True, capture=True)
    workload.tune(model)
    steps = {
        "search": partial(measure_search, workload, model),
        "update_16": partial(measure_updates, workload, model, 16),
        "update_128": partial(measure_updates, workload, model, 128),
        "deepspeed_128": partial(measure_engine, workload, model),
    }
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if on_gpu else "CPU (rehearsal)"}
    for name, step in steps.items():
        free_memory()
        results[name] = step()
        say(f"{name}: {results[name]}")
    return results


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=4, help="batches of each size to time")
    if not torch.cuda.is_available():
        options.set_defaults(tuning_updates=4)
    report(measure, options.parse_args())
