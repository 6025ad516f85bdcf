"""What MLflow is told of a run."""

import json

import yaml

from vrec.data.settings import DEMO
from vrec.methods.interface import INITIAL, TrainStage
from vrec_platform.fingerprint import digest, library_versions, sources
from vrec_platform.holdings import Holdings
from vrec_platform.observer import Observer
from vrec_platform.pipeline import Pipeline
from vrec_platform.prepare import PREPARE
from vrec_platform.records import FORMAT
from vrec_platform.steps import Claim
from vrec_platform.tracking import Tracker


def provenance(kind: str, identity: object) -> dict[str, str]:
    """Tags that say what produced a run. Only the same code with the same `identity` resumes it."""
    code, versions = digest(sources())[:32], library_versions()
    tags = {"vrec.kind": kind, "vrec.format": str(FORMAT), "vrec.code": code}
    tags["vrec.identity"] = digest([identity, code, versions])[:32]
    return tags | {f"version.{name}": version for name, version in versions.items()}


def carry_out(pipeline: Pipeline, tracker: Tracker, observer: Observer, claim: Claim) -> None:
    """Run `pipeline` into an open MLflow run."""
    values = pipeline.config.values()
    tracker.log_file("config.yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode())
    # A parameter can never change, and a study scores a trial on test only once it is chosen.
    tracker.set_tags({"vrec.test": str(values["evaluation"].pop("test")).lower()})
    tracker.log_params(values)
    holdings = Holdings(pipeline.store, tracker.run_id)
    pipeline.run(Observer(holdings, tracker, observer), holdings.claiming(claim))
    tracker.set_tags(
        {
            "vrec.data": digest(pipeline.records[PREPARE].files)[:32],
            "vrec.labels": json.dumps(_labels(pipeline)),
            "vrec.weights": json.dumps(_weight_stages(pipeline)),
        }
    )
    for record in pipeline.records.values():
        for role, blob in record.files.items():
            if role in ("predictions", "map"):
                tracker.log_file(
                    f"{record.prefix}_{role}.{blob.partition('.')[2]}", pipeline.store.blob(blob)
                )


def _weight_stages(pipeline: Pipeline) -> list[str]:
    stages = pipeline.method_stages()
    trained = [INITIAL, *(stage.name for stage in stages if isinstance(stage, TrainStage))]
    return [name for name in trained if name in (*stages[-1].needs, stages[-1].name)]


def _labels(pipeline: Pipeline) -> list[str]:
    summary = pipeline.records[PREPARE].report
    labels = ["generated demo data"] if pipeline.config.run.data.path == DEMO else []
    for split in ("train", "valid", "test"):
        used, available = summary[f"rows/{split}"], summary[f"rows_available/{split}"]
        labels += [f"a sample of {used:,.0f} of {available:,.0f} {split} rows"] if used < available else []
    if summary.get("events/kept") != summary.get("events/read"):
        labels.append(f"{summary['events/kept']:,.0f} of {summary['events/read']:,.0f} events kept")
    labels += ["seen items excluded"] if pipeline.config.run.evaluation.exclude_seen else []
    labels += [f"the weights of run {pipeline.trained.run.id[:8]}"] if pipeline.trained else []
    return labels + pipeline.config.method.labels()
