"""The code that DeepSpeed and the checkpoints run only for large models, forced on a tiny one."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest

from tests.vrec_platform.train.test_loop import assert_same_update, stage, tensors
from vrec.model.settings import LoraSettings
from vrec_platform import tensor_file
from vrec_platform.train import engine, sharded_state

BUCKET_SIZE = 384  # Larger than an attention projection, and smaller than the embedding.


@contextmanager
def force_large_model_paths(*, is_embedding_tied=True):
    """Shrink every size threshold, and check before each optimizer step that DeepSpeed applied them."""
    build_config, step = engine._config, engine.Engine.step

    def build_small_config(*arguments):
        config = build_config(*arguments)
        config["zero_optimization"] |= {
            "sub_group_size": 4 * BUCKET_SIZE,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": BUCKET_SIZE,
            "stage3_max_live_parameters": BUCKET_SIZE,
            "stage3_max_reuse_distance": 0,
        }
        return config

    def check_and_step(self, *arguments):
        deepspeed_engine = self._engine
        model = deepspeed_engine.module.objective.model
        embedding = model.token_head.weight
        assert (model.backbone.decoder.embed_tokens.weight is embedding) == is_embedding_tied
        assert getattr(embedding, "ds_numel", embedding.numel()) > deepspeed_engine.zero_reduce_bucket_size()
        if deepspeed_engine.zero_optimization_stage() == 3:
            trainable = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
            assert sum(parameter.numel() == 0 for parameter in trainable) > len(trainable) / 2
        return step(self, *arguments)

    with (
        patch.object(engine, "_LARGEST_BUCKET", BUCKET_SIZE),
        patch.object(engine, "_config", build_small_config),
        patch.object(engine.Engine, "step", check_and_step),
        patch.object(tensor_file, "CHUNK_BYTES", 1000),
        patch.object(sharded_state, "CHUNK_BYTES", 1000),
    ):
        yield


@pytest.mark.parametrize(
    ("zero_stage", "precision", "offload_optimizer"),
    [
        (1, "fp32", False),
        (2, "fp32", False),
        (3, "fp32", False),
        (1, "bf16", False),
        (2, "bf16", True),
        (3, "bf16", True),
    ],
)
def test_update_matches_reference_after_resume(workers, tmp_path, zero_stage, precision, offload_optimizer):
    subject, tolerance = (stage(), 2e-3) if precision == "fp32" else (stage(aspects=()), 0.15)
    options = {"zero_stage": zero_stage, "precision": precision, "offload_optimizer": offload_optimizer}
    options |= {"micro_batch_size": 2, "context": force_large_model_paths}
    assert workers[2].train(subject, tensors(), tmp_path, stop_at=2, **options) is None
    assert_same_update(
        subject, workers[2].train(subject, tensors(), tmp_path, stop_at=1, **options), tolerance
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_released_parameters_work_with_activation_checkpointing(workers, tmp_path, saved_backbone, lora_rank):
    subject = stage(
        model={"backbone": saved_backbone, "lora": LoraSettings(rank=lora_rank), "softmax": "vocabulary"}
    )
    options = {"zero_stage": 3, "micro_batch_size": 2, "activation_checkpointing": True}
    context = partial(force_large_model_paths, is_embedding_tied=False)
    trained = workers[2].train(subject, tensors(), tmp_path, context=context, **options)
    assert_same_update(subject, trained, 2e-3)
