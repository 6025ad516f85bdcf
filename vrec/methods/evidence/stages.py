"""Describing rows by what was known before them, and training the ranker on those descriptions."""

from itertools import pairwise
from pathlib import Path

import torch
from pydantic import Field

from vrec.methods.common.sequential import ScoringRecommender
from vrec.methods.common.statistics import STATISTICS, statistics
from vrec.methods.evidence.ranker import Prior, Ranker, ShortlistObjective
from vrec.methods.evidence.shortlist import Shortlister
from vrec.methods.interface import (
    FitStage,
    Inputs,
    Objective,
    Output,
    RankingStage,
    Recommender,
    TrainStage,
)
from vrec.settings import Settings
from vrec.tensors import (
    Tensors,
    concatenated,
    evenly_spaced,
    load_weights,
    row_count,
    section,
    sections,
    take,
)

_VALUES_AT_ONCE = 2**22
_VALUES_PER_ITEM = 128  # of a shortlist, while it is described
_LEAST_SPREAD = 0.01


class ShortlistSettings(Settings):
    size: int = Field(100, ge=1, le=1000)
    """Items that the ranker orders for each history. The rest of the catalogue follows them."""
    periods: int = Field(4, ge=1, le=100)
    """The later half of the training rows is cut into these, each described from the rows before it."""
    max_rows: int = Field(32768, ge=100)
    """The most training rows, and validation rows, to describe. Those with a shortlisted target train."""


class Describe(FitStage):
    """Shortlists and features of `train/` and `valid/` rows, each from the training rows before it."""

    shortlist: ShortlistSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train", "valid", STATISTICS)

    def fit(self, inputs: Inputs) -> Output:
        train, settings = inputs["train"], self.shortlist
        ends = torch.linspace(row_count(train) // 2, row_count(train), settings.periods + 1).long().unique()
        periods = [
            self._described(
                inputs,
                inputs[STATISTICS] | statistics(take(train, slice(start)), len(inputs.catalogue)),
                evenly_spaced(take(train, slice(start, end)), settings.max_rows // settings.periods),
            )
            for start, end in pairwise(ends.tolist())
        ]
        valid = evenly_spaced(inputs["valid"], settings.max_rows)
        splits = {"train": concatenated(periods), "valid": self._described(inputs, inputs[STATISTICS], valid)}
        hits = {split: float(rows["hit"].sum()) for split, rows in splits.items()}
        return Output(
            sections(splits), {"train_hits": hits["train"], "valid_recall": hits["valid"] / row_count(valid)}
        )

    def _described(self, inputs: Inputs, known: Tensors, rows: Tensors) -> Tensors:
        shortlister, parts = Shortlister(inputs.catalogue, known, self.shortlist.size), list[Tensors]()
        per_item = _VALUES_PER_ITEM + rows["history"].shape[1]
        batch_size = max(1, _VALUES_AT_ONCE // (len(inputs.catalogue) + self.shortlist.size * per_item))
        for batch in torch.arange(row_count(rows)).split(batch_size):
            part = {name: rows[name][batch] for name in ("history", "target")}
            found = shortlister(part["history"])
            parts.append(with_hits(part | {"items": found.items, "features": found.features}, not parts))
        return concatenated(parts)


def with_hits(rows: Tensors, keep_first: bool = True) -> Tensors:
    """The rows whose target is among their `items`. Keeping the first too leaves a split at least one."""
    hit = rows["items"] == rows["target"][:, None]
    kept = hit.any(1)
    kept[0] |= keep_first
    return take(rows | {"hit": hit}, kept)


class MeasureFeatures(FitStage):
    """Each feature's `mean` and `spread` in training. One that never varies there is switched off."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ("features",)

    def fit(self, inputs: Inputs) -> Output:
        spread, mean = torch.std_mean(inputs["features"]["train/features"].flatten(0, 1), 0, correction=0)
        return Output({"mean": mean, "spread": spread.masked_fill(spread < _LEAST_SPREAD, torch.inf)})


class TrainRanker(TrainStage, RankingStage):
    width: int
    shortlist_size: int

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train", "valid", STATISTICS, "features", "scales")

    @property
    def is_stochastic(self) -> bool:
        return False

    def rows(self, inputs: Inputs, split: str) -> Tensors:
        return section(inputs["features"], split)

    def objective(self, inputs: Inputs) -> Objective:
        return ShortlistObjective(self.ranker(inputs, {}))

    def ranker(self, inputs: Inputs, weights: Tensors) -> Ranker:
        ranker = Ranker(inputs["scales"], self.width)
        load_weights(ranker, weights)
        return ranker

    def prior(self, inputs: Inputs, weights: Tensors) -> Prior:
        shortlister = Shortlister(inputs.catalogue, inputs[STATISTICS], self.shortlist_size)
        return Prior(shortlister, self.ranker(inputs, weights))

    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender:
        return ScoringRecommender(inputs, self.prior(inputs, output))

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        return {name: inputs[name] for name in (STATISTICS, "scales", self.name)}
