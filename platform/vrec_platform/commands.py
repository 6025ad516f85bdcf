"""Each command calls its Python function, and words the answer for people and for scripts."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import asdict, astuple, dataclass, replace
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal

import vrec_platform as api
from vrec_platform import display

if TYPE_CHECKING:
    from vrec_platform.preflight import ResourceReport
    from vrec_platform.registry import Run
    from vrec_platform.runs import Result

_STATES = {True: "stored", False: "to compute"}


@dataclass(frozen=True)
class Answer:
    value: Any = None
    shown: RenderableType = ""
    status: int = 0

    def show(self, output: TextIO, *, as_json: bool) -> None:
        if self.shown:
            console = Console(file=sys.stderr if as_json else output)
            console.width = console.width if console.is_terminal else 200  # a log has no right edge
            console.print(self.shown, crop=False)
        if as_json:
            print(json.dumps(self.value, indent=2, default=str), file=output)


def run(options: Namespace) -> Answer:
    if not options.dry_run:
        return _result(api.run(options.recipe, options.overrides, force=options.force))
    stored = api.dry_run(options.recipe, options.overrides, force=options.force)
    states = {stage: _STATES[found] for stage, found in stored.items()}
    resources = _serialize_resources(stored.resources)
    tables = display.table(["Stage", "State"], states.items()), display.render_resources(resources)
    return Answer({"stages": states, "resources": resources}, Group(*tables))


def study(options: Namespace) -> Answer:
    if options.dry_run:
        stored = api.dry_study(options.study, options.overrides, force=options.force)
        plans = [
            {"name": name, "stages": {stage: _STATES[found] for stage, found in stages.items()}}
            for name, stages in stored.items()
        ]
        rows = [
            [name, ", ".join(stage for stage in stages if not stages[stage]) or "nothing"]
            for name, stages in stored.items()
        ]
        resources = _serialize_resources(_estimate_largest_trial(options))
        tables = (
            display.table(["Trial", "To compute"], rows),
            display.render_resources(resources, "Largest trial"),
        )
        return Answer({"trials": plans, "resources": resources}, Group(*tables))

    result = api.run_study(options.study, options.overrides, force=options.force)
    trials = [
        {
            "run_id": entry.run.id,
            **entry.trial.model_dump(),
            "status": entry.run.status,
            "error": entry.run.error,
            "metrics": _scores(entry.run),
        }
        for entry in result.trials
    ]
    value = {
        "study_id": result.study.id,
        "trials": trials,
        "best_run_id": result.best.id,
        "report": result.report,
    }
    parts = display.listing([entry.run for entry in result.trials]), display.results(result.best)
    return Answer(
        value, Group(*parts, display.line(f"That is the best on validation. Report: {result.report}"))
    )


def data_inspect(options: Namespace) -> Answer:
    audit = api.inspect_data(options.path, options.overrides)
    return Answer(audit, display.audit(audit))


def evaluate(options: Namespace) -> Answer:
    return _result(api.evaluate(options.run, options.overrides))


def compare(options: Namespace) -> Answer:
    from vrec_platform.report.sheets import comparison_sheets

    comparison = api.compare(*options.runs, split=options.split, metrics=options.metric)
    return Answer(asdict(comparison), Group(*map(display.sheet, comparison_sheets(comparison))))


def runs_list(options: Namespace) -> Answer:
    runs = api.Registry().runs(options.experiment, study=options.study)[: options.limit or None]
    return Answer([_summary(run) | {"metrics": _scores(run)} for run in runs], display.listing(runs))


def runs_show(options: Namespace) -> Answer:
    return _whole(api.Registry().get(options.run))


def runs_best(options: Namespace) -> Answer:
    return _whole(
        api.Registry().best(options.metric, options.experiment, study=options.study, lowest=options.lowest)
    )


def runs_alias(options: Namespace) -> Answer:
    run = api.Registry().set_alias(options.alias, options.run)
    return Answer(_summary(run), display.listing([run]))


def runs_rerun(options: Namespace) -> Answer:
    return _result(api.rerun(options.run, options.overrides, force=options.force))


def runs_delete(options: Namespace) -> Answer:
    runs = api.Registry().delete(*options.runs)
    return Answer([run.id for run in runs], Group("Deleted:", display.listing(runs)))


def recommend(options: Namespace) -> Answer:
    model = api.load(options.model)
    (items,) = model.recommend(
        [options.history],
        options.k,
        exclude_seen=options.exclude_seen,
        candidates=options.candidates,
        skip_unknown=options.skip_unknown,
    )
    value: dict[str, Any] = {"items": [asdict(item) for item in items]}
    shown: list[RenderableType] = [display.table(["Item", "Title", "Score"], map(astuple, items))]
    if options.explain:
        steps = model.explain(options.history, skip_unknown=options.skip_unknown)
        value["steps"] = [[asdict(check) for check in step] for step in steps]
        shown.append(display.explanation(steps))
    return Answer(value, Group(*shown))


def export(options: Namespace) -> Answer:
    exported = api.export(options.run, options.folder, register=options.register)
    also = f", and registered it as {exported.model_uri}" if exported.model_uri else ""
    return Answer(asdict(exported), display.line(f"Wrote {exported.folder}{also}"))


def clean(options: Namespace) -> Answer:
    freed = api.clean(dry_run=options.dry_run)
    verb = "Would free" if options.dry_run else "Freed"
    return Answer(asdict(freed), f"{verb} {decimal(freed.bytes)} in {len(freed.files)} files.")


def doctor(options: Namespace) -> Answer:
    findings = api.doctor()
    rows = [["ok" if finding.ok else "FAILED", finding.subject, finding.detail] for finding in findings]
    healthy = all(finding.ok for finding in findings)
    value = {"ok": healthy, "checks": [asdict(finding) for finding in findings]}
    return Answer(value, display.table(["", "Check", "Found"], rows), status=int(not healthy))


def ui(options: Namespace) -> Answer:
    api.ui(options.port, browser=not options.no_browser)
    return Answer()


def _result(result: Result) -> Answer:
    stages = {name: "reused" if link.reused else "computed" for name, link in result.run.stages.items()}
    value = {"run_id": result.run_id, "labels": result.run.labels, "metrics": result.metrics}
    files = {"predictions": result.predictions, "log": result.log}
    shown = Group(display.results(result.run), display.line(f"Predictions: {result.predictions}"))
    return Answer(value | files | {"stages": stages}, shown)


def _whole(run: Run) -> Answer:
    lineage = {name: link.model_dump() for name, link in run.stages.items()}
    details = {
        "config": run.config,
        "metrics": run.metrics,
        "stages": lineage,
        "labels": run.labels,
        "error": run.error,
    }
    trials = api.Registry().runs(study=run.id) if run.is_study else []
    shown = Group(display.listing([run, *trials]), *([] if run.is_study else [display.details(run)]))
    return Answer(_summary(run) | details | {"trials": [trial.id for trial in trials]}, shown)


def _summary(run: Run) -> dict[str, Any]:
    names = ("name", "experiment", "status", "started", "aliases", "study", "is_study")
    return {"run_id": run.id} | {name: getattr(run, name) for name in names}


def _scores(run: Run) -> dict[str, float]:
    return {name: value for name, value in run.metrics.items() if name.startswith(("valid/", "test/"))}


def _estimate_largest_trial(options: Namespace) -> ResourceReport:
    """Return the maximum over a grid's trials or a search's boundaries, as if no stage were stored."""
    from vrec_platform.planning import planned
    from vrec_platform.preflight import build_resource_report
    from vrec_platform.study.design import read_study

    design = read_study(options.study, options.overrides)
    trials = design.corners() if design.settings.search else design.grid_trials()
    reports = [
        build_resource_report(planned(design.values(trial)))
        for trial in trials
        if trial.seed == design.seeds[0]
    ]
    available = max(
        (report.available for report in reports), key=lambda resources: resources.gpu_memory < math.inf
    )
    return replace(
        reports[0], estimate=reduce(or_, (report.estimate for report in reports)), available=available
    )


def _serialize_resources(report: ResourceReport) -> dict[str, dict[str, int | None]]:
    columns = {
        "expected": report.estimate.expected,
        "minimum": report.estimate.minimum,
        "available": report.available,
    }
    result: dict[str, dict[str, int | None]] = {name: {} for name in asdict(report.available)}
    for column, resources in columns.items():
        for name, byte_count in asdict(resources).items():
            result[name][f"{column}_bytes"] = round(byte_count) if math.isfinite(byte_count) else None
    return result
