"""The estimate of a training stage's memory, against the tensors that DeepSpeed allocates."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from tests import tiny
from tests.vrec_platform.train.test_loop import MODEL, stage, tensors
from vrec_platform.backbone_size import get_backbone_size
from vrec_platform.compute import ComputeSettings
from vrec_platform.estimation import estimate_training
from vrec_platform.train.engine import Engine
from vrec_platform.train.gradient_accumulation import BatchRunner, LossAccumulator

# Wide enough for the decoder's matrices to outweigh everything else.
SUBJECT = stage(
    aspects=(), model={"reasoning_steps": 0, "scratch": MODEL.scratch.model_copy(update={"width": 256})}
)


def measure_peak_tensor_bytes(compute):
    """Return the peak over the engine's construction and one optimizer step on one row."""
    inputs, device = tiny.inputs(**tensors()), torch.device("cpu")
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        objective = SUBJECT.seeded_objective(inputs)
        runner = BatchRunner(SUBJECT.rows(inputs, "train"), objective, compute, chained=False)
        engine = Engine(objective, SUBJECT.schedule, compute, device)
        batch = runner.collate(engine, torch.arange(dist.get_world_size()), training=True)
        batch.run(engine, LossAccumulator(objective.coefficients))
        engine.step(0.01)
    engine.close()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("offload_optimizer", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("worker_count", "zero_stage"), [(1, 1), (2, 1), (2, 2), (2, 3)])
def test_measured_peak_lies_between_minimum_and_expected(
    workers, worker_count, zero_stage, precision, offload_optimizer
):
    options = {"zero_stage": zero_stage, "precision": precision, "offload_optimizer": offload_optimizer}
    compute = ComputeSettings(device="cpu", workers=worker_count, micro_batch_size=1, **options)
    measured_bytes = sum(workers[worker_count].run_on_each_rank(measure_peak_tensor_bytes, compute))
    estimate = estimate_training(get_backbone_size(SUBJECT.model), SUBJECT.model, compute, has_ranking=False)
    assert measured_bytes / 4 < estimate.minimum.host_memory < measured_bytes < estimate.expected.host_memory
