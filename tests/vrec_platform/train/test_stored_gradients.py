"""The path of CUDA graphs through DeepSpeed, on a CPU: padded batches, and stored gradients."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch.distributed as dist

from tests.vrec_platform.train.test_loop import assert_same_update, stage, tensors
from vrec.model.backbone import Execution
from vrec_platform.train import engine
from vrec_platform.train.loss import LossModule


@contextmanager
def force_capture():
    def enable_static_layout(objective, compute):
        objective.model.backbone.execution = Execution(static=True)
        return True

    with (
        patch.object(engine, "can_capture", enable_static_layout),
        # Rank 1 has no bucket, so it runs unpadded while rank 0 takes the path of a graph.
        patch("vrec.model.batch.MAX_BUCKET_COUNT", 0 if dist.get_rank() else 16),
        patch.object(
            LossModule, "_compute_gradients", autospec=True, side_effect=LossModule._compute_gradients
        ) as spy,
    ):
        yield
    assert spy.called


@pytest.mark.parametrize("zero_stage", [1, 2])
@pytest.mark.parametrize(
    ("worker_count", "precision", "subject", "tolerance"),
    [(1, "fp32", stage(), 2e-3), (2, "fp32", stage(), 2e-3), (2, "bf16", stage(aspects=()), 0.15)],
)
def test_stored_gradients_give_the_reference_update(
    workers, tmp_path, worker_count, precision, subject, tolerance, zero_stage
):
    options = {"zero_stage": zero_stage, "precision": precision, "micro_batch_size": 2}
    options["activation_checkpointing"] = worker_count == 1
    trained = workers[worker_count].train(subject, tensors(), tmp_path, context=force_capture, **options)
    assert_same_update(subject, trained, tolerance)
