"""What has become of a study's trials. MLflow alone remembers it, so a study can be killed at any moment."""

from dataclasses import dataclass

from vrec_platform.recording import provenance
from vrec_platform.registry import PARENT_TAG, PRUNED_TAG, Registry, Run
from vrec_platform.study.design import Design, Trial

_TRIAL_TAG = "vrec.trial"


@dataclass(frozen=True)
class Entry:
    trial: Trial
    run: Run

    def is_complete(self, *, test: bool) -> bool:
        return self.run.status == "finished" and (not test or "evaluate_test" in self.run.stages)


@dataclass(frozen=True)
class Ledger:
    design: Design
    study_id: str
    pins: dict[str, str]  # by trial name: the contents of the files that a trial of a grid names

    def tags(self, trial: Trial) -> dict[str, str]:
        identity = provenance("run", [self.study_id, self.design.values(trial), self.pins.get(trial.name)])
        return identity | {PARENT_TAG: self.study_id, _TRIAL_TAG: trial.model_dump_json()}

    def entries(self, registry: Registry) -> dict[str, Entry]:
        """The trials that have begun, by name, as the study now defines them."""
        entries = {}
        for run in reversed(registry.search(self.design.settings.experiment, {PARENT_TAG: self.study_id})):
            trial = Trial.model_validate_json(run.tags[_TRIAL_TAG])
            if (
                trial.variant in self.design.variants
                and self.tags(trial)["vrec.identity"] == run.tags["vrec.identity"]
            ):
                entries[trial.name] = Entry(trial, run)
        return entries


def final_score(entry: Entry, metric: str, registry: Registry) -> float | None:
    """A finished trial's score, or a pruned one's last."""
    if entry.run.status == "pruned":
        return next(reversed(epoch_scores(entry, metric, registry)), None)
    return entry.run.metrics.get(metric)


def epoch_scores(entry: Entry, metric: str, registry: Registry) -> list[float]:
    if "vrec.last_stage" not in entry.run.tags:
        return []
    scores = [
        value for _, value in registry.history(entry.run.id, f"{entry.run.tags['vrec.last_stage']}/{metric}")
    ]
    return scores[: int(entry.run.tags[PRUNED_TAG])] if entry.run.status == "pruned" else scores
