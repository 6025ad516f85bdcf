"""The DeepSpeed loop on a GPU, against plain PyTorch on the CPU."""

import pytest

from tests.vrec_platform.train.test_loop import assert_same_update, stage, tensors


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("zero_stage", [1, 2, 3])
@pytest.mark.parametrize(
    ("precision", "subject", "tolerance"), [("fp32", stage(), 2e-3), ("bf16", stage(aspects=()), 0.15)]
)
def test_it_gives_the_plain_update_across_a_resume(
    worker, tmp_path, precision, subject, tolerance, zero_stage, offload
):
    options = {"device": "cuda", "precision": precision, "zero_stage": zero_stage, "micro_batch_size": 2}
    options |= {"offload_optimizer": offload, "activation_checkpointing": offload}
    assert worker.train(subject, tensors(), tmp_path, stop_at=2, **options) is None
    assert_same_update(subject, worker.train(subject, tensors(), tmp_path, stop_at=1, **options), tolerance)
