"""`vrec run`, `vrec evaluate` and `vrec runs rerun`: from settings to a tracked, finished run."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vrec.errors import SettingError
from vrec.settings import merged
from vrec_platform.console import watching
from vrec_platform.locations import log_file
from vrec_platform.origins import Origin
from vrec_platform.overrides import Overrides, flattened, nested
from vrec_platform.pipeline import Pipeline, require_stages
from vrec_platform.planning import planned
from vrec_platform.preflight import ResourceReport, build_resource_report
from vrec_platform.prepare import PREPARE
from vrec_platform.recipe import overridden, read_recipe
from vrec_platform.registry import WEIGHTS_TAG, Registry, Run
from vrec_platform.steps import forcing

_ALWAYS_OPEN = ("name", "experiment", "train", "evaluation", "data.path", "data.items", "data.max_eval_rows")


@dataclass(frozen=True)
class Result:
    run: Run
    metrics: dict[str, float]  # every stage's final figures
    predictions: str  # a Parquet file, for the test split if it was scored and else for validation
    log: Path

    @property
    def run_id(self) -> str:
        return self.run.id


class Plan(dict[str, bool]):
    """Whether each stage is stored, by name."""

    resources: ResourceReport


def run(
    recipe: str | Path, overrides: Overrides = (), *, force: Collection[str] = (), quiet: bool = False
) -> Result:
    """Run a recipe, a file or a packaged one by name. Finished stages are reused, unless named in `force`."""
    return _execute(planned(overridden(read_recipe(recipe), overrides), force=force), force, quiet)


def dry_run(recipe: str | Path, overrides: Overrides = (), *, force: Collection[str] = ()) -> Plan:
    """Return whether each stage of `run` is stored already, and the resources that the others need."""
    pipeline = planned(overridden(read_recipe(recipe), overrides), force=force)
    require_stages(force, [pipeline])
    plan = Plan(pipeline.survey(force))
    plan.resources = build_resource_report(pipeline, [name for name, is_stored in plan.items() if is_stored])
    return plan


def evaluate(reference: str, overrides: Overrides = (), *, quiet: bool = False) -> Result:
    """Score a finished run's weights under other settings, as a new run. Nothing is trained."""
    registry = Registry()
    base = Origin(registry.get(reference))
    changes = nested(overrides)
    allowed = (*_ALWAYS_OPEN, *base.config.method.INFERENCE_SETTINGS)
    for key in flattened(changes):
        if not any(f"{key}.".startswith(f"{name}.") for name in allowed):
            raise SettingError(
                f"{key} cannot change without training; use `vrec run`. These can: {', '.join(allowed)}."
            )
    values = merged(base.run.config, {"name": f"{base.run.name} (evaluated)"[-250:]})
    trained = Origin(registry.get(base.run.tags.get(WEIGHTS_TAG, base.run.id)))
    return _execute(planned(merged(values, changes), trained=trained), (), quiet)


def rerun(
    reference: str, overrides: Overrides = (), *, force: Collection[str] = (), quiet: bool = False
) -> Result:
    """Run the saved config of a run or a trial again, on the same data."""
    registry, overrides = Registry(), nested(overrides)
    earlier = registry.get(reference)
    if earlier.is_study or not earlier.params:
        raise SettingError(
            f"Run {earlier.id} has no config of its own to run. For a study, repeat `vrec study`."
        )
    if WEIGHTS_TAG in earlier.tags:
        return evaluate(earlier.id, overrides, quiet=quiet)
    pipeline = planned(overridden(earlier.config, overrides), force=force)
    files = earlier.stages[PREPARE].inputs if PREPARE in earlier.stages else pipeline.file_digests
    if files != pipeline.file_digests and not {"data.path", "data.items"} & flattened(overrides).keys():
        raise SettingError(
            f"data.path: the files have changed since run {earlier.id}. Restore them, or accept the new ones "
            "by setting data.path again."
        )
    return _execute(pipeline, force, quiet)


def _execute(pipeline: Pipeline, force: Collection[str], quiet: bool) -> Result:
    require_stages(force, [pipeline])
    from vrec_platform.recording import carry_out, provenance  # MLflow's import would delay every refusal
    from vrec_platform.tracking import tracked

    settings, registry = pipeline.config.run, Registry()
    origin = {WEIGHTS_TAG: pipeline.trained.run.id} if pipeline.trained else {}
    tags = provenance("run", [pipeline.config.values(), pipeline.file_digests, origin]) | origin
    with (
        tracked(registry, settings.experiment, settings.name or settings.method, tags) as tracker,
        watching(log_file(tracker.run_id), quiet=quiet) as display,
    ):
        display.console.print(f"Run {tracker.run_id}, logging to {log_file(tracker.run_id)}")
        try:
            carry_out(pipeline, tracker, display, forcing(force))
        finally:
            pipeline.crew.dismiss()
    metrics = {name: value for record in pipeline.records.values() for name, value in record.metrics.items()}
    predictions = pipeline.store.address(list(pipeline.records.values())[-1].files["predictions"])
    return Result(registry.get(tracker.run_id), metrics, predictions, log_file(tracker.run_id))
