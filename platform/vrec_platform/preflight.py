"""Rejecting a run that cannot fit its nodes before it starts, with the settings that would fit."""

import itertools
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import ray

from vrec.errors import SettingError
from vrec.model.settings import BackboneSettings
from vrec.settings import merged
from vrec_platform import cluster
from vrec_platform.config import Config
from vrec_platform.estimation import GIB, Estimate, Resources, estimate_stages
from vrec_platform.hardware import get_available_resources
from vrec_platform.overrides import nested
from vrec_platform.pipeline import Pipeline

_RESOURCE_LABELS = {
    "gpu_memory": "memory on each GPU",
    "host_memory": "host memory",
    "store_disk": "free space in the store",
    "temporary_disk": "free space in each node's TMPDIR",
}
_NEGLIGIBLE_BYTES = 2**28  # A run that needs less is not worth the time to query the nodes.
_MAX_SUGGESTIONS = 3
_SUGGESTED_LORA_RANK = 16


@dataclass(frozen=True)
class ResourceReport:
    estimate: Estimate
    available: Resources  # `math.inf` where unknown


def build_resource_report(pipeline: Pipeline, stored_names: Collection[str] = ()) -> ResourceReport:
    available = get_available_resources(pipeline.config.run.train.device, pipeline.store)
    return ResourceReport(_estimate_pipeline(pipeline, stored_names), available)


def require_resources(pipeline: Pipeline, force: Collection[str] = ()) -> None:
    """Raise `SettingError` if a stage that must be computed needs more than the nodes have."""
    if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return  # A trial, which its study has checked.
    if max(astuple(_estimate_pipeline(pipeline).minimum)) < _NEGLIGIBLE_BYTES:
        return
    report = build_resource_report(pipeline)
    if not _find_shortages(report.estimate.minimum, report.available):
        return
    # Only now is the store consulted, because that hashes the data files.
    stored = replace(pipeline, records={}).survey(force)
    stored_names = [name for name, is_stored in stored.items() if is_stored]
    minimum, available = _estimate_pipeline(pipeline, stored_names).minimum, report.available
    if shortages := _find_shortages(minimum, available):
        problems = [
            f"at least {getattr(minimum, name) / GIB:.1f} GiB of {_RESOURCE_LABELS[name]}, "
            f"but {getattr(available, name) / GIB:.1f} GiB is available"
            for name in shortages
        ]
        suggestions = _suggest_settings(pipeline, stored_names, available)
        remedy = "Choose a smaller model.backbone, or larger nodes."
        if suggestions:
            remedy = "Each of these settings would fit:" + "".join(f"\n  {line}" for line in suggestions)
        if "store_disk" in shortages:
            remedy = f"Free space with `vrec clean`, or set VREC_STORAGE to a larger disk. {remedy}"
        raise SettingError(f"This run cannot fit. It needs {'; and '.join(problems)}. {remedy}")


def _estimate_pipeline(pipeline: Pipeline, stored_names: Collection[str] = ()) -> Estimate:
    if pipeline.trained is not None:
        stored_names = {*stored_names, *(stage.name for stage in pipeline.method_stages())}
    return estimate_stages(pipeline.stages(), pipeline.config.run.train, stored_names)


def _find_shortages(required: Resources, available: Resources) -> list[str]:
    return [name for name, byte_count in asdict(required).items() if byte_count > getattr(available, name)]


def _suggest_settings(pipeline: Pipeline, stored_names: Collection[str], available: Resources) -> list[str]:
    """Return minimal sets of overrides whose expected needs fit. Those that keep the model come first."""
    compute_changes, model_changes = _list_candidate_changes(pipeline.config)
    candidates, solutions = [*compute_changes, *model_changes], list[set[tuple[str, Any]]]()
    for count in range(1, len(candidates) + 1):
        for changes in itertools.combinations(candidates, count):
            if len(dict(changes)) < count or any(solution <= set(changes) for solution in solutions):
                continue
            # Another precision or model changes the keys of the stored stages.
            keeps_keys = all(
                change in compute_changes and change[0] != "train.precision" for change in changes
            )
            try:
                config = Config.from_values(merged(pipeline.config.values(), nested(dict(changes))))
                estimate = _estimate_pipeline(
                    replace(pipeline, config=config), stored_names if keeps_keys else ()
                )
            except SettingError:  # The method does not allow these settings.
                continue
            if not _find_shortages(estimate.expected, available):
                solutions.append(set(changes))
    best_per_kind = [
        [solution for solution in solutions if solution.isdisjoint(model_changes)][: _MAX_SUGGESTIONS - 1],
        [solution for solution in solutions if not solution.isdisjoint(model_changes)][:1],
    ]
    return [
        " ".join(f"{key}={str(value).lower()}" for key, value in sorted(solution))
        for solution in itertools.chain(*best_per_kind)
    ]


def _list_candidate_changes(config: Config) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
    """Return the overrides that may save memory: those of `train`, and those that change the model."""
    compute = config.run.train
    targets: list[tuple[str, Any]] = [("zero_stage", 2), ("zero_stage", 3)]
    if compute.device == "cuda":
        targets += [("workers", sum(node.gpus for node in cluster.machines("cuda"))), ("precision", "bf16")]
        targets += [("offload_optimizer", not compute.offload_optimizer)]
    targets += [
        ("workers", 1),
        ("micro_batch_size", 1),
        ("activation_checkpointing", True),
        ("keep_checkpoints", 1),
    ]
    compute_changes = [
        (f"train.{key}", value) for key, value in dict.fromkeys(targets) if getattr(compute, key) != value
    ]
    model_changes = [
        (f"{name}.lora.rank", _SUGGESTED_LORA_RANK)
        for name, value in config.method
        if isinstance(value, BackboneSettings) and not value.lora.rank and config.run.init_from is None
    ]
    return compute_changes, model_changes
