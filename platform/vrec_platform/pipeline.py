"""A run's stages in order: each is found in the store, or else computed where its kind belongs."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from vrec.data.sources import Source
from vrec.errors import SettingError
from vrec.evaluation.evaluate import Evaluate
from vrec.evaluation.thoughts import PortrayThoughts
from vrec.inference import rows_at_once
from vrec.methods.interface import INITIAL, FitStage, MapStage, Output, RankingStage, Stage, TrainStage
from vrec_platform import cluster
from vrec_platform.config import Config
from vrec_platform.jobs import Job, Listener
from vrec_platform.mapping import map_rows
from vrec_platform.observer import Observer
from vrec_platform.origins import Origin
from vrec_platform.predictions import predictions_table
from vrec_platform.prepare import PREPARE, file_digests, prepare
from vrec_platform.records import Product, Record
from vrec_platform.runtime.waiting import WaitReporter
from vrec_platform.steps import Claim, Step
from vrec_platform.store import Store
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.crew import Crew
from vrec_platform.train.loop import Training, Validation
from vrec_platform.train.worker import TrainTask


@dataclass
class Pipeline:
    config: Config
    source: Source
    store: Store
    start: Origin | None = None  # the run whose weights training starts from
    trained: Origin | None = None  # the run whose stages stand in for the method's
    crew: Crew = field(default_factory=Crew)
    records: dict[str, Record] = field(default_factory=dict)  # the stages that are finished, by name
    computed: set[str] = field(default_factory=set)  # the stages that this run did not reuse

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return file_digests(self.source)

    @property
    def _rows_at_once(self) -> int:
        return rows_at_once(self.config.run.evaluation.batch_size, self.config.run.train.device)

    def run(self, observer: Observer, claim: Claim) -> None:
        for step in self.steps():
            with claim(step) as forced:
                record = None if forced else self._find(step)
                self.records[step.name] = record or self._compute(step, observer)
            observer.finished(self.records[step.name], reused=step.name not in self.computed)

    def survey(self, force: Collection[str] = ()) -> dict[str, bool]:
        """Whether each stage is known to be stored, without computing any."""
        stored = {}
        for step in self.steps():
            if step.inputs is not None and step.name not in force and (record := self._find(step)):
                self.records[step.name] = record
            stored[step.name] = step.name in self.records
        return stored

    def steps(self) -> Iterator[Step]:
        """Each is made only when it is asked for, so it sees the records of those before it."""
        settings = self.config.run.data.model_dump(mode="json", exclude={"path", "items"})
        yield Step(PREPARE, settings, ["vrec.data.assembly"], self.file_digests, self._prepare)
        if PREPARE in self.records:
            self._require_fitting_data(self.records[PREPARE])
        if self.start is not None:
            yield Step(
                INITIAL, {"order": list(self.start.weights)}, [], self.start.weights, self._merge_weights
            )
        for stage in self.stages():
            yield self._step(stage)

    def stage_names(self) -> list[str]:
        return [PREPARE, *(stage.name for stage in self.stages())]

    def method_stages(self) -> list[Stage]:
        prepared = self.records.get(PREPARE)
        categories = prepared.report["categories"] if prepared else 1 + self.source.may_have_categories
        return self.config.method.stages(self.config.facts(categories), self.config.run.seed)

    def stages(self) -> list[Stage]:
        stages, evaluation = self.method_stages(), self.config.run.evaluation
        ranker = stages[-1]
        assert isinstance(ranker, RankingStage)
        if evaluation.thoughts and ranker.thinks:
            stages.append(PortrayThoughts(name="thoughts", ranker=ranker))
        splits, cutoffs = (
            ["valid", "test"] if evaluation.test else ["valid"],
            tuple(sorted(set(evaluation.cutoffs))),
        )
        for split in splits:
            probe = evaluation.headline if evaluation.diagnostics and split == splits[-1] else None
            stages.append(
                Evaluate(
                    name=f"evaluate_{split}",
                    ranker=ranker,
                    split=split,
                    cutoffs=cutoffs,
                    exclude_seen=evaluation.exclude_seen,
                    probe_cutoff=probe,
                )
            )
        return stages

    def _step(self, stage: Stage) -> Step:
        train = self.config.run.train
        parts = list(_with_inner_stages(stage))
        settings = stage.model_dump(mode="json") | {"kind": [type(part).__qualname__ for part in parts]}
        modules = ["vrec.data.dataset", *(type(part).__module__ for part in parts)]
        compute: Callable[..., Product] = self._fit
        if isinstance(stage, MapStage):
            settings["precision"], compute = train.precision, self._map
            modules += ["vrec.inference", "vrec.data.chains"]
        if isinstance(stage, Evaluate):
            modules.append(predictions_table.__module__)
        if isinstance(stage, PortrayThoughts):
            modules.append("vrec_platform.report.thought_map")
        if isinstance(stage, TrainStage):
            settings |= {
                "precision": train.precision,
                "validation_cutoff": self.config.run.evaluation.headline,
                "exclude_seen": self.config.run.evaluation.exclude_seen,
            }
            if stage.is_stochastic:
                settings["slicing"] = [train.workers, train.micro_batch_size, train.device]
            modules.append(Training.__module__)
            compute = self._train

        blobs = {name: record.files["output"] for name, record in self.records.items() if name != PREPARE}
        blobs |= self.records[PREPARE].files if PREPARE in self.records else {}
        needs = ("items", *stage.needs)
        inputs = {name: blobs[name] for name in needs} if blobs.keys() >= set(needs) else None
        return Step(stage.name, settings, modules, inputs, partial(compute, stage))

    def _find(self, step: Step) -> Record | None:
        if self.trained is not None and step.name in (stage.name for stage in self.method_stages()):
            return self.trained.record(step.name, self.store)
        return self.store.find(step.name, step.key)

    def _require_fitting_data(self, prepared: Record) -> None:
        if self.start is not None and not self.config.method.fits_any_catalogue:
            self.start.require_same_data(prepared, ["items"], "init_from")
        if self.trained is not None:
            self.trained.require_same_data(prepared, ["items", "train"], "data.path")

    def _compute(self, step: Step, observer: Observer) -> Record:
        assert step.inputs is not None
        observer.started(step.name)
        started = time.monotonic()
        if step.name != PREPARE:
            self._start_workers_early()
        product = step.compute(step, partial(observer.heard, step.name))
        origin = {"name": step.name, "key": step.key, "settings": step.settings, "inputs": step.inputs}
        record = Record(**dict(product), **origin, seconds=time.monotonic() - started)
        self.store.finish(record)
        self._checkpoints(step).clear()
        self.computed.add(step.name)
        return record

    def _start_workers_early(self) -> None:
        """Overlap the workers' start with the stages before training. Other clusters may bill for that."""
        stages = self.method_stages() if self.trained is None and cluster.is_embedded() else []
        if any(isinstance(stage, TrainStage) and stage.name not in self.records for stage in stages):
            self.crew.start(self.config.run.train, self.store)

    def _prepare(self, step: Step, listener: Listener) -> Product:
        with _report_driver_wait(step):
            return prepare(self.source, self.config.run.data, self.file_digests, self.store)

    def _merge_weights(self, step: Step, listener: Listener) -> Product:
        outputs = map(self.store.tensors, (step.inputs or {}).values())
        with _report_driver_wait(step):
            weights = {name: weight for output in outputs for name, weight in output.items()}
            return self._stored(Output(weights))

    def _fit(self, stage: FitStage, step: Step, listener: Listener) -> Product:
        with _report_driver_wait(step):
            return self._stored(stage.fit(self._job(stage, step).open_inputs()))

    def _map(self, stage: MapStage, step: Step, listener: Listener) -> Product:
        job = self._job(stage, step)
        results, seconds_per_row = map_rows(job, self._rows_at_once, self.crew, listener)
        with _report_driver_wait(step):
            output = stage.finish(job.open_inputs(), results)
            product = self._stored(output)
        product.report["milliseconds_per_row"] = 1000 * seconds_per_row
        if isinstance(stage, Evaluate):
            items, rows = (self.store.table(job.blobs[name]) for name in ("items", stage.split))
            product.files["predictions"] = self.store.put_table(
                predictions_table(items, rows, output.tensors)
            )
        if isinstance(stage, PortrayThoughts):
            from vrec_platform.report.thought_map import thought_map

            product.files["map"] = self.store.put(thought_map(output.tensors, output.report), "png")
        return product

    def _train(self, stage: TrainStage, step: Step, listener: Listener) -> Product:
        evaluation = self.config.run.evaluation
        validation = Validation(evaluation.headline, self._rows_at_once, evaluation.exclude_seen)
        task = TrainTask(self._job(stage, step), validation, self._checkpoints(step))
        return self.crew.run_task(task, listener)

    def _checkpoints(self, step: Step) -> Checkpoints:
        return Checkpoints(self.store, step.checkpoint_label, self.config.run.train.keep_checkpoints)

    def _job(self, stage: Any, step: Step) -> Job[Any]:
        assert step.inputs is not None
        return Job(stage, self.store, step.inputs, self.config.run.train)

    def _stored(self, output: Output) -> Product:
        return Product(files={"output": self.store.put_tensors(output.tensors)}, report=output.report)


def _report_driver_wait(step: Step) -> WaitReporter:
    return WaitReporter(f"the driver to compute and store stage {step.name}")


def _with_inner_stages(stage: Stage) -> Iterator[Stage]:
    yield stage
    for _, value in stage:
        if isinstance(value, Stage):
            yield from _with_inner_stages(value)


def require_stages(names: Collection[str], pipelines: Collection[Pipeline], setting: str = "--force") -> None:
    known = dict.fromkeys(name for pipeline in pipelines for name in pipeline.stage_names())
    for name in set(names) - set(known):
        raise SettingError(f"{setting}: there is no stage {name!r}. Choose from: {', '.join(known)}.")
