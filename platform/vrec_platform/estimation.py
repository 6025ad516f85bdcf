"""The GPU memory, host memory and disk space that stages need, computed from their settings.

Only language-model backbones are counted. Other models and the data depend on the catalogue, which is
unknown before `prepare`.
"""

from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from typing import Self

from vrec.methods.interface import INITIAL, MapStage, RankingStage, Stage, TrainStage
from vrec.model.settings import BackboneSettings, BackboneSource, ModelSettings
from vrec_platform.backbone_size import BackboneSize, get_backbone_size
from vrec_platform.compute import ComputeSettings

GIB = 2**30
_FP32_BYTES = 4
_OPTIMIZER_BYTES = 3 * _FP32_BYTES  # a master weight and two moments
_DRIVER_BYTES = 1.5 * GIB  # the driver and Ray's own processes
_WORKER_BYTES = {"cpu": 1.0 * GIB, "cuda": 3.0 * GIB}  # the interpreter and its libraries
_CUDA_CONTEXT_BYTES = 1.5 * GIB  # with the workspaces of cuBLAS and NCCL
_CPU_MICRO_BATCH_BYTES = 2 * GIB  # the budget if `micro_batch_size` is unset
_POSITIONS_PER_ROW = 512
_LOGITS_PER_ROW = 32
_MAX_BUCKET_ELEMENTS = 2 * 10**8  # the engine's limit for a gradient reduction
_MAX_LIVE_PARAMETERS = 10**9  # what ZeRO-3 keeps gathered, by DeepSpeed's default


@dataclass(frozen=True)
class Resources:
    """Byte counts."""

    gpu_memory: float = 0  # of each GPU
    host_memory: float = 0  # of all processes on all nodes
    store_disk: float = 0
    temporary_disk: float = 0  # of each node

    def __add__(self, other: Self) -> Resources:
        return Resources(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __or__(self, other: Self) -> Resources:
        """Return the maximum of each resource."""
        return Resources(*map(max, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Estimate:
    expected: Resources = Resources()
    minimum: Resources = Resources()  # A run with less certainly fails.

    def __or__(self, other: Self) -> Estimate:
        return Estimate(self.expected | other.expected, self.minimum | other.minimum)


def estimate_stages(
    stages: Sequence[Stage], compute: ComputeSettings, stored_names: Collection[str] = ()
) -> Estimate:
    """Return the peak needs of the `stages` that are not in `stored_names`. `compute` must be resolved.

    A stage's settings do not tell which parameters it trains. The expected figures assume that every
    training stage trains the backbone or its adapters. The minimum assumes so only of the first one, and
    only if it does not start from another run's weights.
    """
    estimate, output_bytes, is_backbone_trained = Estimate(), 0, False
    for stage in stages:
        source = _find_backbone(stage)
        if source is None or not isinstance(stage, TrainStage | MapStage):
            continue
        try:
            size = get_backbone_size(source)
        except KeyError:  # An incomplete configuration leaves the stage unestimated, and so unrejected.
            continue
        is_pending = stage.name not in stored_names
        if isinstance(stage, TrainStage) and isinstance(source, BackboneSettings):
            is_certain = not is_backbone_trained and INITIAL not in stage.needs
            is_backbone_trained = True
            if is_pending:
                training = estimate_training(
                    size, source, compute, has_ranking=isinstance(stage, RankingStage)
                )
                estimate |= training if is_certain else Estimate(training.expected)
                output_bytes += _FP32_BYTES * _count_parameters(size, source)[1]
        elif is_pending:
            estimate |= _estimate_inference(size, compute)
    overhead = Resources(
        gpu_memory=_CUDA_CONTEXT_BYTES * (compute.device == "cuda"),
        host_memory=_DRIVER_BYTES + compute.workers * _WORKER_BYTES[compute.device],
        store_disk=output_bytes,
    )
    return Estimate(estimate.expected + overhead, estimate.minimum)


def estimate_training(
    size: BackboneSize, settings: BackboneSettings, compute: ComputeSettings, *, has_ranking: bool
) -> Estimate:
    """Return the needs of a stage that trains the backbone or its adapters, without any process overhead.

    With `has_ranking`, validation builds a second copy of the model on each worker.
    """
    total_count, trainable_count = _count_parameters(size, settings)
    item_bytes, stage, is_cuda = compute.dtype.itemsize, compute.zero_stage, compute.device == "cuda"
    shard_count = trainable_count / compute.workers
    model_bytes, gradient_bytes = item_bytes * total_count, item_bytes * trainable_count
    shard_gradient_bytes = _FP32_BYTES * shard_count

    # A worker's device holds `resident` throughout, and at least `step` more during an optimizer step.
    resident, step, offloaded = model_bytes / (compute.workers if stage == 3 else 1), 0.0, 0.0
    if compute.offload_optimizer:
        offloaded = _OPTIMIZER_BYTES * shard_count + shard_gradient_bytes
    else:
        resident += _OPTIMIZER_BYTES * shard_count
        if stage == 1 and compute.precision == "bf16":  # DeepSpeed keeps complete fp32 gradients.
            resident += _FP32_BYTES * trainable_count
        elif stage == 3:
            resident += shard_gradient_bytes
        else:
            step = shard_gradient_bytes
        if is_cuda and stage < 3:  # The buffer that CUDA graphs accumulate gradients in.
            resident += gradient_bytes
    validation = model_bytes * has_ranking
    minimum = resident + max(step, validation)

    # Temporary tensors: gradients before their reduction, two buckets, and a flat copy of the shard.
    temporary: float = 2 * _FP32_BYTES * min(trainable_count, _MAX_BUCKET_ELEMENTS) + gradient_bytes * (
        stage == 1
    )
    temporary += shard_gradient_bytes * (not compute.offload_optimizer)
    temporary += item_bytes * min(total_count, _MAX_LIVE_PARAMETERS) * (stage == 3)
    expected = resident + max(step + temporary, validation) + _estimate_activation_bytes(size, compute)

    # The host builds every model in fp32, and casts it. Offloading stages weights and gradients there.
    loading = (_FP32_BYTES + item_bytes * (compute.precision == "bf16")) * total_count
    host = loading + offloaded + 2 * item_bytes * shard_count * compute.offload_optimizer
    weight_bytes = _FP32_BYTES * trainable_count
    if has_ranking and not is_cuda:  # Validation also maps the weights, and repacks its copy for oneDNN.
        host += weight_bytes / compute.workers + validation
    disk = Resources(
        # A checkpoint is written before the oldest is deleted, and each may have its own best weights.
        store_disk=(compute.keep_checkpoints + 1) * (_OPTIMIZER_BYTES * trainable_count + weight_bytes),
        temporary_disk=2 * weight_bytes,
    )
    if not is_cuda and compute.precision == "fp32":  # Frozen weights may stay mapped from their file.
        minimum -= _FP32_BYTES * (total_count - trainable_count) / (compute.workers if stage == 3 else 1)
    return Estimate(
        _assign_memory(expected, host, compute) + disk,
        _assign_memory(minimum, offloaded, compute) + Resources(store_disk=weight_bytes),
    )


def _estimate_inference(size: BackboneSize, compute: ComputeSettings) -> Estimate:
    item_bytes = compute.dtype.itemsize
    device_bytes = item_bytes * size.parameter_count + _estimate_activation_bytes(size, compute, 1)
    # A stage with few rows uses only one worker, and it may drop the output layer.
    one_worker = compute.model_copy(update={"workers": 1})
    min_bytes = item_bytes * (size.decoder_parameter_count + size.embedding_parameter_count)
    return Estimate(
        _assign_memory(device_bytes, _FP32_BYTES * size.parameter_count, compute),
        _assign_memory(min_bytes, 0, one_worker),
    )


def _estimate_activation_bytes(size: BackboneSize, compute: ComputeSettings, row_count: int = 0) -> float:
    """Return the activations of `row_count` rows, or by default of the smallest micro-batch."""
    row_count = row_count or compute.micro_batch_size or 0
    features = size.layer_count * size.layer_features
    if compute.activation_checkpointing:
        features = size.layer_features + 2 * size.layer_count * size.width
    logit_bytes = 3 * _FP32_BYTES * _LOGITS_PER_ROW * size.vocabulary_size
    row_bytes = compute.dtype.itemsize * _POSITIONS_PER_ROW * features + logit_bytes
    if not row_count and compute.device == "cpu":
        return max(row_bytes, min(_CPU_MICRO_BATCH_BYTES, 8 * row_bytes))
    return max(1, row_count) * row_bytes


def _assign_memory(device_bytes: float, host_bytes: float, compute: ComputeSettings) -> Resources:
    """Convert one worker's bytes. Without a GPU, the device is the host."""
    if compute.device == "cuda":
        return Resources(device_bytes, compute.workers * host_bytes)
    return Resources(0, compute.workers * (device_bytes + host_bytes))


def _count_parameters(size: BackboneSize, settings: BackboneSettings) -> tuple[int, int]:
    """Return the total and the trainable count. Only a model that generates tokens trains its embeddings."""
    total_count, trainable_count = size.parameter_count, size.parameter_count
    if not isinstance(settings, ModelSettings):
        total_count = size.decoder_parameter_count + size.embedding_parameter_count
        trainable_count = size.decoder_parameter_count
    if settings.lora.rank:
        trainable_count = size.count_lora_parameters(settings.lora.rank)
    return total_count, trainable_count


def _find_backbone(stage: Stage) -> BackboneSource | None:
    """Return the backbone among the fields of `stage`. Inference may also use that of an inner stage."""
    for _, value in stage:
        source = (
            _find_backbone(value) if isinstance(value, Stage) and not isinstance(stage, TrainStage) else value
        )
        if isinstance(source, BackboneSource):
            return source
    return None
