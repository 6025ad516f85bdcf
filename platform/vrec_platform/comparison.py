"""`vrec compare`: paired differences between runs that were scored on the same rows in the same way."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from vrec.data.dataset import user_numbers
from vrec.errors import SettingError
from vrec.evaluation.metrics import MISS, row_scores
from vrec.evaluation.settings import EvaluationSettings
from vrec.evaluation.significance import holm, mean_intervals, p_values
from vrec_platform.registry import WEIGHTS_TAG, Registry, Run
from vrec_platform.store import Store

_PROTOCOL = ("evaluation.cutoffs", "evaluation.exclude_seen")
_NOT_THE_MODEL = ("name", "experiment", "seed", "data.", "evaluation.", "train.")


@dataclass(frozen=True)
class Estimate:
    """A mean over rows and seeds, with its 95% interval over users."""

    value: float
    low: float
    high: float
    spread: float | None = None  # the standard deviation over seeds


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    name: str
    run_ids: list[str]
    estimates: dict[str, Estimate]


@dataclass(frozen=True)
class Difference:
    name: str
    baseline: str
    metric: str
    change: Estimate
    p: float  # of a t-test over users
    p_holm: float  # corrected for all the differences of the comparison
    p_seeds: float | None  # of Welch's test over seeds, where both groups have several


@dataclass(frozen=True)
class Comparison:
    split: str
    unit: str  # what is resampled: "user", or "row" where the data names no users
    groups: list[Group]
    differences: list[Difference]

    @property
    def method(self) -> str:
        why = ", because the data names no users" if self.unit == "row" else ""
        return f"95% intervals from a paired bootstrap by {self.unit}{why}. They do not cover other seeds."


def compare(*references: str, split: str = "test", metrics: Sequence[str] = ()) -> Comparison:
    """Compare runs with the first. Those that differ only in seed are pooled; a study gives its trials."""
    registry = Registry()
    runs: dict[str, Run] = {}
    for run in map(registry.get, references):
        trials = (
            [trial for trial in reversed(registry.runs(study=run.id)) if _is_scored(trial, split)]
            if run.is_study
            else [run]
        )
        runs |= {trial.id: trial for trial in trials}
    if len(runs) < 2:
        raise SettingError(
            f"A comparison needs two different runs that were scored on {split}. Name another."
        )
    groups = _grouped(list(runs.values()))
    if len(groups) == 1:  # nothing but seeds: show each, then all together
        seeds = {f"{run.name}, seed {run.params['seed']}": [run] for run in runs.values()}
        apart = compare_groups(seeds, split, metrics)
        return Comparison(
            split, apart.unit, apart.groups + compare_groups(groups, split, metrics).groups, apart.differences
        )
    return compare_groups(groups, split, metrics)


def compare_groups(
    groups: Mapping[str, Sequence[Run]], split: str, metrics: Sequence[str] = ()
) -> Comparison:
    """Each group against the first. `metrics` defaults to Recall and NDCG by item at the headline cutoff."""
    runs = [run for group in groups.values() for run in group]
    for run in runs:
        _require_comparable(runs[0], run, split)
    metrics, store = _checked_metrics(metrics, runs[0]), Store()
    tables = {run.id: store.table(run.stages[f"evaluate_{split}"].files["predictions"]) for run in runs}
    users = user_numbers(tables[runs[0].id])
    # [seeds, metrics, rows] for each group
    scores = {
        name: np.stack([_row_scores(tables[run.id], metrics) for run in group])
        for name, group in groups.items()
    }
    baseline, *others = scores
    means = [scores[name].mean(0) for name in scores]
    changes = [mean - means[0] for mean in means[1:]]
    lines = np.concatenate([*means, *changes])
    estimates = iter(zip(lines.mean(1).tolist(), mean_intervals(lines, users), strict=True))

    summaries = []
    for name, group in groups.items():
        by_metric = {}
        for metric, seeds in zip(metrics, scores[name].mean(2).T.tolist(), strict=True):
            value, interval = next(estimates)
            by_metric[metric] = Estimate(
                value, *interval, statistics.stdev(seeds) if len(seeds) > 1 else None
            )
        summaries.append(Group(name, [run.id for run in group], by_metric))

    pairs = [(name, place) for name in others for place in range(len(metrics))]
    plain = p_values(np.concatenate(changes), users) if changes else []
    differences = [
        Difference(
            name,
            baseline,
            metrics[place],
            Estimate(value, *interval),
            p,
            corrected,
            _over_seeds(scores[name][:, place], scores[baseline][:, place]),
        )
        for (name, place), (value, interval), p, corrected in zip(
            pairs, estimates, plain, holm(plain), strict=True
        )
    ]
    unit = "row" if tables[runs[0].id]["user"].is_null().all() else "user"
    return Comparison(split, unit, summaries, differences)


def _is_scored(run: Run, split: str) -> bool:
    return run.status == "finished" and f"evaluate_{split}" in run.stages


def _require_comparable(first: Run, run: Run, split: str) -> None:
    if not _is_scored(run, split):
        state = "was not scored on it" if run.status == "finished" else f"is {run.status}"
        raise SettingError(
            f"Run {run.id[:8]} has no {split} predictions: it {state}. Try --split valid, or `vrec evaluate`."
        )
    ours, theirs = first.stages["prepare"], run.stages["prepare"]
    parts = [part for part in ("items", "train", "valid", split) if ours.files[part] != theirs.files[part]]
    keys = [key for key in first.params if key in _PROTOCOL or (parts and key.startswith("data."))]
    found = [
        f"{key} ({first.params[key]} and {run.params.get(key)})"
        for key in keys
        if first.params[key] != run.params.get(key)
    ]
    found += [f"the {'catalogue' if part == 'items' else part + ' rows'}" for part in dict.fromkeys(parts)]
    if found:
        raise SettingError(
            f"Runs {first.id[:8]} and {run.id[:8]} cannot be compared. They differ in {', '.join(found)}. "
            "Run both on the same data, or align the protocol with `vrec evaluate`."
        )


def _checked_metrics(metrics: Sequence[str], run: Run) -> list[str]:
    evaluation = EvaluationSettings(cutoffs=run.config["evaluation"]["cutoffs"])
    for metric in metrics:
        match = re.fullmatch(r"(title_)?(recall|ndcg|mrr)_at_([1-9][0-9]*)", metric)
        if not match or int(match[3]) > max(evaluation.cutoffs):
            raise SettingError(
                f"--metric cannot be {metric!r}. Write recall_at_K, ndcg_at_K or mrr_at_K, with or without "
                f"title_ before it, and K up to {max(evaluation.cutoffs)}."
            )
    return list(dict.fromkeys(metrics)) or [f"{name}_at_{evaluation.headline}" for name in ("recall", "ndcg")]


def _row_scores(predictions: pl.DataFrame, metrics: Sequence[str]) -> np.ndarray:
    ranks = {
        name: torch.tensor(predictions[name].fill_null(MISS).to_numpy()) for name in ("rank", "title_rank")
    }
    scores = row_scores(ranks, {int(metric.rpartition("_")[2]) for metric in metrics})
    return np.stack([scores[metric].numpy() for metric in metrics])


def _over_seeds(scores: np.ndarray, baseline: np.ndarray) -> float | None:
    from scipy.stats import ttest_ind

    first, second = scores.mean(1), baseline.mean(1)
    if min(len(first), len(second)) < 2 or not (np.ptp(first) or np.ptp(second)):
        return None
    return float(ttest_ind(first, second, equal_var=False).pvalue)


def _grouped(runs: list[Run]) -> dict[str, list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if _model(group[0]) == _model(run) and all(
                run.params["seed"] != other.params["seed"] for other in group
            ):
                group.append(run)
                break
        else:
            groups.append([run])
    names = [re.sub(r", seed \d+$", "", group[0].name) for group in groups]
    return {
        name if names.count(name) == 1 else f"{name} {group[0].id[:8]}": group
        for name, group in zip(names, groups, strict=True)
    }


def _model(run: Run) -> tuple[object, ...]:
    settings = {key: value for key, value in run.params.items() if not key.startswith(_NOT_THE_MODEL)}
    return settings, run.params.get("train.precision"), run.tags["vrec.code"], run.tags.get(WEIGHTS_TAG)
