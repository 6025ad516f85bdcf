"""Conducting a study: what is left to run, what to score on test, and the report."""

import os
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from vrec.errors import SettingError, VrecError
from vrec_platform import cluster
from vrec_platform.compute import ComputeSettings
from vrec_platform.config import Config
from vrec_platform.console import ProgressDisplay, watching
from vrec_platform.estimation import estimate_stages
from vrec_platform.fingerprint import digest
from vrec_platform.locations import local_folder, log_file
from vrec_platform.overrides import Overrides, flattened
from vrec_platform.pipeline import Pipeline, require_stages
from vrec_platform.planning import planned
from vrec_platform.registry import Registry, Run
from vrec_platform.study.claims import Claims
from vrec_platform.study.design import Design, Trial, read_study

if TYPE_CHECKING:
    from vrec_platform.study.ledger import Entry, Ledger

type Study = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class StudyResult:
    study: Run
    trials: list[Entry]
    best: Run  # the first seed of the configuration with the best mean validation score
    report: Path


def run_study(
    file: Study, overrides: Overrides = (), *, force: Collection[str] = (), quiet: bool = False
) -> StudyResult:
    """Run a study: a file, a packaged one by name, or a mapping. Run again, it goes on where it was."""
    design = read_study(file, overrides)
    pipelines = _checked(design, force)
    from vrec_platform.report.page import write_report  # these imports would delay every refusal
    from vrec_platform.study.ledger import Ledger
    from vrec_platform.tracking import tracked

    settings, registry = design.settings, Registry()
    pins = _pins(pipelines)
    tags = _study_tags(design, pins)
    if any(
        run.status == "running"
        for run in registry.search(settings.experiment, {"vrec.identity": tags["vrec.identity"]})
    ):
        raise VrecError(
            f"The study {settings.name!r} is running already. Wait for it, or give this one another name."
        )
    resumable = ("interrupted", "failed", "finished")
    with (
        tracked(registry, settings.experiment, settings.name, tags, resume=resumable) as tracker,
        watching(log_file(tracker.run_id), quiet=quiet) as display,
    ):
        display.console.print(f"Study {tracker.run_id}, logging to {log_file(tracker.run_id)}")
        conductor = _Conductor(
            Ledger(design, tracker.run_id, {} if settings.search else pins),
            pipelines,
            registry,
            display,
            tuple(force),
        )
        entries = conductor.conduct()
        best = _best([entry for entry in entries if entry.run.status == "finished"], settings.metric)
        if not best:
            raise VrecError(
                f"No trial finished. The first one: {entries[0].run.error if entries else 'see the log'}"
            )
        display.started("report")
        report = write_report(local_folder() / "reports" / tracker.run_id, design, entries, best, registry)
        for path in sorted(report.parent.iterdir()):
            tracker.log_file(path.name, path.read_bytes())
        tracker.log_file("study.json", settings.model_dump_json(indent=2).encode())
        tracker.set_tags({"vrec.best": best[0].run.id, "mlflow.note.content": settings.description})
        tracker.log_metrics({f"best/{settings.metric}": _mean(best, settings.metric)})
    return StudyResult(registry.get(tracker.run_id), entries, best[0].run, report)


def dry_study(
    file: Study, overrides: Overrides = (), *, force: Collection[str] = ()
) -> dict[str, dict[str, bool]]:
    """For each trial, whether each stage is stored already. For a search, the stages of its recipe."""
    design = read_study(file, overrides)
    pipelines = _checked(design, force)
    if design.settings.search:
        pipelines = {
            f"{design.settings.trials} trials of the search": planned(
                design.values(Trial(seed=design.seeds[0]))
            )
        }
    return {
        name: pipeline.survey({*force, *design.settings.unshared}) for name, pipeline in pipelines.items()
    }


class _Conductor:
    def __init__(
        self,
        ledger: Ledger,
        pipelines: dict[str, Pipeline],
        registry: Registry,
        display: ProgressDisplay,
        force: tuple[str, ...],
    ) -> None:
        self._ledger, self._design, self._settings = ledger, ledger.design, ledger.design.settings
        self._registry, self._display, self._force = registry, display, force
        runs = [pipeline.config.run for pipeline in pipelines.values()]
        self._tests = all(run.evaluation.test for run in runs)
        self._pipelines = pipelines
        self._has_tuned = False

    def conduct(self) -> list[Entry]:
        settings = self._settings
        if settings.search:
            self._search()
            names = [
                name for name, entry in self._entries().items() if entry.trial.seed == self._design.seeds[0]
            ]
            best = _best(self._entries(names).values(), settings.metric)
            chosen = [
                entry.trial.model_copy(update={"seed": seed}) for entry in best for seed in self._design.seeds
            ]
            self._complete(chosen, test=self._tests)
            self._require_complete(best)
            entries = self._entries([*names, *(trial.name for trial in chosen)]).values()
            return sorted(entries, key=lambda entry: entry.trial.number or 0)

        trials = self._design.grid_trials()
        names = [trial.name for trial in trials]
        self._complete(trials, test=self._tests and settings.test == "all", redo=bool(self._force))
        if self._tests and settings.test == "best":
            entries = self._entries(names).values()
            by_variant = [
                [entry for entry in entries if entry.trial.variant == name] for name in self._design.variants
            ]
            best = [entry for part in by_variant for entry in _best(part, settings.metric)]
            self._complete([entry.trial for entry in best], test=True)
            self._require_complete(best)
        return list(self._entries(names).values())

    def _require_complete(self, chosen: list[Entry]) -> None:
        for entry in self._entries(entry.trial.name for entry in chosen).values():
            if not entry.is_complete(test=self._tests):
                raise VrecError(
                    f"The best trial, {entry.trial.name}, could not be scored on test. {entry.run.error}"
                )

    def _search(self) -> None:
        entries = [entry for entry in self._entries().values() if entry.trial.seed == self._design.seeds[0]]
        ended = (
            []
            if self._force
            else [entry for entry in entries if entry.run.status in ("finished", "pruned", "failed")]
        )
        again = [entry.trial for entry in entries if entry not in ended]
        count = max(len(again), (self._settings.trials or 0) - len(ended))
        if count:
            from vrec_platform.study.search import scheduler, searcher

            search = searcher(self._design, ended, again, self._registry)
            requirements = map(self._get_requirements, _examples(self._design))
            sharers = min(self._count_sharers(requirement, count) for requirement in requirements)
            pruner = scheduler(self._design, ended, self._registry)
            self._tune(count, sharers, test=False, search_alg=search, scheduler=pruner)

    def _complete(self, trials: list[Trial], *, test: bool, redo: bool = False) -> None:
        entries = self._entries()
        left = [
            trial
            for trial in trials
            if redo or trial.name not in entries or not entries[trial.name].is_complete(test=test)
        ]
        if not left:
            return
        from vrec_platform.study.trial_queue import QueuedTrial, TrialQueue

        requirements = [self._get_requirements(trial) for trial in left]
        shares = {}
        for requirement in set(requirements):
            sharers = self._count_sharers(requirement, len(left))
            shares[requirement] = sharers, cluster.get_cluster_fraction(*requirement, sharers)
        queued = [QueuedTrial(trial, *shares[key]) for trial, key in zip(left, requirements, strict=True)]
        max_running_count = max(item.sharers for item in queued)
        queue = TrialQueue(queued, self._claims, max_running_count)
        self._tune(len(left), max_running_count, test=test, search_alg=queue)

    @cached_property
    def _claims(self) -> Any:
        cluster.connect()
        return ray.remote(Claims).options(num_cpus=0, **cluster.on_this_node()).remote()

    def _get_requirements(self, trial: Trial) -> tuple[ComputeSettings, int]:
        """Return the trial's compute settings as requested, and its expected host memory in bytes."""
        values = self._design.values(trial)
        pipeline = self._pipelines.get(trial.name) or planned(values)
        estimate = estimate_stages(pipeline.stages(), pipeline.config.run.train)
        return Config.from_values(values).run.train, int(estimate.expected.host_memory)

    def _count_sharers(self, requirements: tuple[ComputeSettings, int], trial_count: int) -> int:
        """Return how many of `trial_count` trials with these `requirements` would run at a time."""
        capacity = cluster.capacity(*requirements)
        return min(capacity, self._settings.concurrency or capacity, trial_count)

    def _tune(self, trial_count: int, sharers: int, *, test: bool, **strategy: Any) -> None:
        from vrec_platform.study.runner import Orders
        from vrec_platform.study.tuning import run_trials

        unshared = () if self._has_tuned else self._settings.unshared  # scoring on test retrains nothing
        self._has_tuned = True
        prefixes = ("VREC_", "MLFLOW_", "HF_TOKEN", "RAY_ADDRESS")
        variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
        orders = Orders(
            self._ledger, self._claims, sharers, test, self._force, unshared, Path.cwd(), variables
        )
        run_trials(orders, self._registry, self._display, trial_count, **strategy)

    def _entries(self, names: Iterable[str] | None = None) -> dict[str, Entry]:
        entries = self._ledger.entries(self._registry)
        return entries if names is None else {name: entries[name] for name in names if name in entries}


def _examples(design: Design) -> list[Trial]:
    return list(design.corners()) if design.settings.search else design.grid_trials()


def _checked(design: Design, force: Collection[str]) -> dict[str, Pipeline]:
    """Plan every trial of a grid, or each corner of a search, so that a mistake shows before any work."""
    pipelines = {trial.name: planned(design.values(trial)) for trial in _examples(design)}
    require_stages(force, pipelines.values())
    require_stages(design.settings.unshared, pipelines.values(), "unshared")
    cutoff = int(design.settings.metric.rpartition("_")[2])
    if any(cutoff not in pipeline.config.run.evaluation.cutoffs for pipeline in pipelines.values()):
        raise SettingError(
            f"metric: {design.settings.metric} needs {cutoff} among evaluation.cutoffs. Add it."
        )
    return pipelines


def _pins(pipelines: dict[str, Pipeline]) -> dict[str, str]:
    """For each trial, a digest of what its settings only name: data files, a backbone, another run."""
    by_data = {pipeline.config.run.data: pipeline for pipeline in pipelines.values()}
    pins = {}
    for name, pipeline in pipelines.items():
        run, values = pipeline.config.run, flattened(pipeline.config.values())
        pins[name] = digest([by_data[run.data].file_digests, values.get("model.revision"), run.init_from])
    return pins


def _study_tags(design: Design, pins: dict[str, str]) -> dict[str, str]:
    """More trials, seeds, points or variants extend a study. Other settings or code begin another."""
    from vrec_platform.recording import provenance

    fixed = design.settings.model_dump(mode="json", include={"name", "search", "metric", "pruning", "test"})
    searched = sorted(set(pins.values())) if design.settings.search else None
    return provenance("study", [fixed, design.base, searched])


def _best(entries: Iterable[Entry], metric: str) -> list[Entry]:
    """The trials of the configuration with the best mean validation score, whatever befell them after it."""
    configurations = defaultdict(list)
    for entry in entries:
        if metric in entry.run.metrics:
            configurations[entry.trial.configuration].append(entry)
    return max(configurations.values(), key=lambda group: _mean(group, metric), default=[])


def _mean(entries: list[Entry], metric: str) -> float:
    return statistics.fmean(entry.run.metrics[metric] for entry in entries)
