"""A small typed view of MLflow, which is the only database.

A run's parameters are its whole config, and its `vrec.stage.*` tags name its stages' files in the store.
"""

import json
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import FileLock
from pydantic import BaseModel

from vrec.errors import SettingError, VrecError
from vrec_platform.liveness import is_alive
from vrec_platform.locations import local_folder, tracking_uri
from vrec_platform.overrides import nested, parse_value

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

Status = Literal["running", "finished", "failed", "pruned", "interrupted"]

STAGE_TAG = "vrec.stage."
ALIAS_TAG = "vrec.alias."
PARENT_TAG = "mlflow.parentRunId"
PRUNED_TAG = "vrec.pruned_at_epoch"
WEIGHTS_TAG = "vrec.weights_from"
_SHORTEST_PREFIX = 4


class StageLink(BaseModel):
    """One link of a run's lineage. Each input is a file of an earlier stage, or the digest of a data file."""

    key: str
    inputs: dict[str, str]
    files: dict[str, str]
    reused: bool
    seconds: float


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    experiment: str
    status: Status
    started: datetime
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    aliases: tuple[str, ...]

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, as a recipe would hold it."""
        texts = self.params | (
            {"evaluation.test": self.tags["vrec.test"]} if "vrec.test" in self.tags else {}
        )
        return nested({key: parse_value(key, text) for key, text in sorted(texts.items())})

    @property
    def stages(self) -> dict[str, StageLink]:
        """The finished stages in running order, from the data onwards."""
        names = json.loads(self.tags.get("vrec.stages", "[]"))
        return {name: StageLink.model_validate_json(self.tags[STAGE_TAG + name]) for name in names}

    @property
    def study(self) -> str | None:
        """The id of the study that this run is a trial of."""
        return self.tags.get(PARENT_TAG)

    @property
    def is_study(self) -> bool:
        return self.tags["vrec.kind"] == "study"

    @property
    def error(self) -> str | None:
        return self.tags.get("vrec.error") or None

    @property
    def labels(self) -> list[str]:
        """What must be said wherever its figures are shown."""
        return json.loads(self.tags.get("vrec.labels", "[]"))


class Registry:
    def __init__(self, uri: str | None = None) -> None:
        """By default, the MLflow that `MLFLOW_TRACKING_URI` names, or else the embedded one."""
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.uri = uri or tracking_uri()
        self._folder = local_folder()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise VrecError(f"VREC_STORAGE: cannot create the folder ({error}). Name another.") from None
        try:
            with self.lock():  # two processes that create one database break it
                self.client = MlflowClient(self.uri, self.uri)
        except Exception as error:
            raise VrecError(
                f"MLFLOW_TRACKING_URI: MLflow cannot be opened ({error}). Correct it, or unset it."
            ) from error

    @property
    def address(self) -> str:
        """The URI without a password."""
        return re.sub(r"//[^/@]*@", "//", self.uri)

    def lock(self) -> FileLock:
        return FileLock(self._folder / "mlflow.lock")

    def experiment_id(self, name: str) -> str:
        """The experiment of that name, which is created if need be."""
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            # A server places artifacts itself; a database would put them in the working directory.
            artifacts = None if self.uri.startswith("http") else (self._folder / "artifacts").as_uri()
            return self.client.create_experiment(name, artifacts)
        if experiment.lifecycle_stage != "active":
            raise SettingError(
                f"experiment: {name!r} was deleted in MLflow. Restore it, or choose another name."
            )
        return experiment.experiment_id

    def runs(self, experiment: str | None = None, *, study: str | None = None) -> list[Run]:
        """Runs and studies, the latest first; with `study`, its trials."""
        return self.search(experiment, {PARENT_TAG: self.get(study).id} if study else {})

    def get(self, reference: str) -> Run:
        """The run with this id, alias, unique name or unique start of an id."""
        experiments = self._experiments()
        alias = next(
            (e.tags[ALIAS_TAG + reference] for e in experiments.values() if ALIAS_TAG + reference in e.tags),
            None,
        )
        reference = alias or reference
        if _is_id(reference):
            matches = self._search(experiments, f"attributes.run_id = '{reference}'")
        else:
            everything = self.search()
            by_prefix = [
                run
                for run in everything
                if len(reference) >= _SHORTEST_PREFIX and run.id.startswith(reference)
            ]
            matches = [run for run in everything if run.name == reference] or by_prefix
        if not matches:
            raise SettingError(
                f"No run has the id, alias or name {reference!r}. `vrec runs list` shows them."
            )
        if len(matches) > 1:
            ids = ", ".join(run.id[:8] for run in matches[:10])
            raise SettingError(f"{reference!r} could mean {len(matches)} runs. Use an id: {ids}.")
        return matches[0]

    def best(
        self,
        metric: str = "valid/ndcg_at_10",
        experiment: str | None = None,
        *,
        study: str | None = None,
        lowest: bool = False,
    ) -> Run:
        """The finished run with the highest value of `metric`, or the `lowest`."""
        runs = [
            run for run in self.runs(experiment, study=study) if run.status == "finished" and not run.is_study
        ]
        scored = [run for run in reversed(runs) if metric in run.metrics]
        if not scored:
            raise SettingError(
                f"No finished run has the metric {metric!r}. `vrec runs show RUN` lists a run's."
            )
        return (min if lowest else max)(scored, key=lambda run: run.metrics[metric])

    def set_alias(self, alias: str, reference: str) -> Run:
        """Point `alias` at a run, and so away from any other."""
        if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", alias, re.ASCII) or _is_id(alias):
            raise SettingError(
                f"{alias!r} cannot be an alias. Use a letter, then letters, digits, _, - or dots."
            )
        run = self.get(reference)
        for experiment in self._experiments().values():
            if experiment.name == run.experiment:
                self.client.set_experiment_tag(experiment.experiment_id, ALIAS_TAG + alias, run.id)
            elif ALIAS_TAG + alias in experiment.tags:
                self.client.delete_experiment_tag(experiment.experiment_id, ALIAS_TAG + alias)
        return self.get(run.id)

    def delete(self, *references: str) -> list[Run]:
        """Delete runs, and studies with their trials. MLflow can restore them until `vrec clean`."""
        named = [self.get(reference) for reference in references]
        runs = {run.id: run for one in named for run in (one, *self.runs(study=one.id))}
        for run in runs.values():
            if run.status == "running":
                raise SettingError(f"Run {run.id} is running, so nothing was deleted. Stop it first.")
        for other in self.runs():
            for origin in {other.params.get("init_from"), other.tags.get(WEIGHTS_TAG)} & runs.keys():
                if other.id not in runs:
                    raise SettingError(
                        f"Run {origin} stays, because run {other.id} uses its weights. Name both."
                    )
        for run_id in runs:
            self.client.delete_run(run_id)
        return list(runs.values())

    def deleted_ids(self) -> set[str]:
        """Those deleted here or in MLflow's pages, alone or with their experiment."""
        from mlflow.entities import ViewType

        ids = [e.experiment_id for e in _all_pages(self.client.search_experiments, ViewType.ALL)]
        return {
            run.info.run_id for run in _all_pages(self.client.search_runs, ids, "", ViewType.DELETED_ONLY)
        }

    def register(self, name: str, run_id: str, folder: Path) -> str:
        """Add the export in `folder` to its run and to MLflow's model registry. Returns its URI."""
        from mlflow.exceptions import MlflowException

        try:
            try:
                self.client.create_registered_model(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            self.client.log_artifacts(run_id, str(folder), "model")
            source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
            return f"models:/{name}/{self.client.create_model_version(name, source, run_id).version}"
        except MlflowException as error:
            raise SettingError(f"--register: MLflow refused ({error}). {folder} is whole.") from error

    def history(self, run_id: str, metric: str) -> list[tuple[int, float]]:
        """A metric's (step, value) pairs in order. Where a resumed run repeated a step, the later value."""
        points = sorted(self.client.get_metric_history(run_id, metric), key=lambda point: point.timestamp)
        return sorted({point.step: point.value for point in points}.items())

    def search(self, experiment: str | None = None, tags: dict[str, str] | None = None) -> list[Run]:
        """The runs that have these `tags`, whose values are ids or digests."""
        experiments = {id: e for id, e in self._experiments().items() if experiment in (None, e.name)}
        assert all(value.isalnum() for value in (tags or {}).values())
        return self._search(experiments, " and ".join(f"tags.`{k}` = '{v}'" for k, v in (tags or {}).items()))

    def _search(self, experiments: dict[str, Any], query: str) -> list[Run]:
        if not experiments:
            return []
        found = _all_pages(self.client.search_runs, list(experiments), query)
        return [
            _typed(run, experiments[run.info.experiment_id]) for run in found if "vrec.kind" in run.data.tags
        ]

    def _experiments(self) -> dict[str, Any]:
        return {
            experiment.experiment_id: experiment for experiment in _all_pages(self.client.search_experiments)
        }


def _typed(run: MlflowRun, experiment: Any) -> Run:
    tags = run.data.tags
    statuses: dict[str, Status] = {"FINISHED": "finished", "FAILED": "failed"}
    status = statuses.get(run.info.status, "interrupted")
    if run.info.status == "RUNNING" and is_alive(tags):
        status = "running"
    elif status == "interrupted" and PRUNED_TAG in tags:
        status = "pruned"
    aliases = [
        key
        for key, value in experiment.tags.items()
        if key.startswith(ALIAS_TAG) and value == run.info.run_id
    ]
    return Run(
        id=run.info.run_id,
        name=run.info.run_name,
        experiment=experiment.name,
        status=status,
        started=datetime.fromtimestamp(run.info.start_time / 1000, UTC),
        params=run.data.params,
        metrics=run.data.metrics,
        tags=tags,
        aliases=tuple(key.removeprefix(ALIAS_TAG) for key in aliases),
    )


def _is_id(reference: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", reference) is not None


def _all_pages(search: Any, *arguments: Any) -> list[Any]:
    page = search(*arguments)
    found = list(page)
    while page.token:
        page = search(*arguments, page_token=page.token)
        found += page
    return found
