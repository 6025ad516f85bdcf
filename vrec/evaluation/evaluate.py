"""The one evaluator: a stage that ranks every row of a split with any method's recommender."""

import torch
from pydantic import SerializeAsAny
from torch import Tensor

from vrec.evaluation.diagnostics import Prober, donors
from vrec.evaluation.metrics import coverage, row_scores, target_ranks
from vrec.evaluation.significance import mean_intervals
from vrec.evaluation.slices import slices
from vrec.methods.interface import Inputs, MapStage, Output, RankingStage, Recommender, RowMapper
from vrec.tensors import Tensors


class _Ranker(RowMapper):
    def __init__(self, recommender: Recommender, k: int, exclude_seen: bool, prober: Prober | None) -> None:
        super().__init__()
        self.recommender, self.k, self.exclude_seen, self.prober = recommender, k, exclude_seen, prober

    def estimate_row_bytes(self, rows: Tensors) -> Tensor:
        return self.recommender.estimate_row_bytes(rows["history"], self.k)

    def forward(self, rows: Tensors) -> Tensors:
        targets, titles = rows["target"], self.recommender.titles
        seen = rows["history"] if self.exclude_seen else None
        ranking = self.recommender.rank(rows["history"], self.k, excluded=seen)
        results = {"items": ranking.items, "scores": ranking.scores} | target_ranks(ranking, targets, titles)
        if self.prober is not None:
            for probe, spoilt in self.prober.rank(
                rows["history"], rows["donor_history"], self.k, seen
            ).items():
                results[f"{probe}/rank"] = target_ranks(spoilt, targets, titles)["rank"]
        return results


class Evaluate(MapStage):
    """It reports each metric with `_low` and `_high`, its 95% interval."""

    ranker: SerializeAsAny[RankingStage]
    split: str
    cutoffs: tuple[int, ...]
    exclude_seen: bool = False
    probe_cutoff: int | None  # None: no diagnostics

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.ranker.needs, self.ranker.name, "train", self.split)

    def rows(self, inputs: Inputs) -> Tensors:
        rows = inputs[self.split]
        return rows | {"donor_history": rows["history"][donors(rows["user"])]}

    def mapper(self, inputs: Inputs) -> RowMapper:
        recommender = self.ranker.recommender(inputs, inputs[self.ranker.name])
        prober = Prober(recommender, inputs["train"]["history"]) if self.probe_cutoff else None
        return _Ranker(recommender, max(self.cutoffs), self.exclude_seen, prober)

    def finish(self, inputs: Inputs, results: Tensors) -> Output:
        scores = row_scores(results, self.cutoffs)
        report = self._breakdown(inputs, results)
        for probe in [name.removesuffix("/rank") for name in results if name.endswith("/rank")]:
            assert self.probe_cutoff is not None
            own, spoilt = (
                row_scores({"rank": results[name]}, [self.probe_cutoff]) for name in ("rank", f"{probe}/rank")
            )
            report |= {f"{probe}/{metric}": float(values.mean()) for metric, values in spoilt.items()}
            scores |= {f"{probe}/{metric}_change": values - own[metric] for metric, values in spoilt.items()}
        intervals = mean_intervals(torch.stack(list(scores.values())), inputs[self.split]["user"])
        for (name, values), (low, high) in zip(scores.items(), intervals, strict=True):
            report |= {name: float(values.mean()), f"{name}_low": low, f"{name}_high": high}
        return Output(results, report)

    def _breakdown(self, inputs: Inputs, results: Tensors) -> dict[str, float]:
        catalogue, by_item = inputs.catalogue, row_scores({"rank": results["rank"]}, self.cutoffs)
        report = {f"coverage_at_{k}": coverage(results["items"][:, :k], len(catalogue)) for k in self.cutoffs}
        report["rows"] = len(results["rank"])
        for name, mask in slices(inputs[self.split], catalogue.counts(inputs["train"]["target"])).items():
            report[f"slice/{name}/rows"] = float(mask.sum())
            report |= {
                f"slice/{name}/{metric}": float(values[mask].mean()) for metric, values in by_item.items()
            }
        return report
