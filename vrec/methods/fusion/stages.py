"""Training the model to rerank, and choosing on validation how far to trust it."""

from pathlib import Path

import torch
from pydantic import SerializeAsAny
from torch import Tensor

from vrec.methods.evidence.stages import TrainRanker, with_hits
from vrec.methods.fusion.reranking import Reranker, RerankingObjective, shortlist_loss
from vrec.methods.interface import FitStage, Inputs, MapStage, Objective, Output, Recommender, RowMapper
from vrec.methods.vrec.decoding import AfterTraining
from vrec.methods.vrec.stages import TrainReasoner
from vrec.model.reasoner import Reasoner
from vrec.tensors import Tensors, section, sections

_ROWS_AT_ONCE = 1024


class PickLeaders(FitStage):
    """The ranker's best `items` and their log `prior`, for the rows whose target is among them."""

    evidence: SerializeAsAny[TrainRanker]
    depth: int

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.evidence.needs, self.evidence.name)

    @torch.no_grad()
    def fit(self, inputs: Inputs) -> Output:
        ranker, splits = self.evidence.ranker(inputs, inputs[self.evidence.name]), {}
        for split in ("train", "valid"):
            rows = self.evidence.rows(inputs, split)
            scores = torch.cat([ranker(part) for part in rows["features"].split(_ROWS_AT_ONCE)])
            prior, places = scores.topk(min(self.depth, scores.shape[1]))
            leaders = {"items": rows["items"].gather(1, places), "prior": prior}
            splits[split] = with_hits(leaders | {name: rows[name] for name in ("history", "target")})
        return Output(
            sections(splits), {f"{name}_hits": float(rows["hit"].sum()) for name, rows in splits.items()}
        )


class TrainReranker(TrainReasoner):
    evidence: SerializeAsAny[TrainRanker]
    depth: int
    weight: float

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, *self.evidence.needs, self.evidence.name, "leaders")

    def examples(self, inputs: Inputs, split: str) -> Tensors:
        return section(inputs["leaders"], split)

    def objective(self, inputs: Inputs) -> Objective:
        return RerankingObjective(self._reasoner(inputs), self.loss, self.aspects, self.weight)

    def recommender(self, inputs: Inputs, output: Tensors) -> Reranker:
        prior = self.evidence.prior(inputs, inputs[self.evidence.name])
        return Reranker(inputs, super().recommender(inputs, output), prior, self.depth, self.weight)

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        return super().export(inputs, folder) | self.evidence.export(inputs, folder)


class _TitleScorer(RowMapper):
    def __init__(self, model: Reasoner) -> None:
        super().__init__()
        self.model = model

    def estimate_row_bytes(self, rows: Tensors) -> Tensor:
        return self.model.estimate_inference_bytes(rows["history"], rows["items"].shape[1])

    def forward(self, rows: Tensors) -> Tensors:
        reasoning = self.model.reason(self.model.prepare(rows["history"], rows["items"]))
        return {"log_probs": self.model.score_titles(reasoning).log_probs}


class ChooseWeight(MapStage, AfterTraining):
    """Of `weights`, the one with the least validation loss."""

    trained: SerializeAsAny[TrainReranker]
    weights: tuple[float, ...]

    def rows(self, inputs: Inputs) -> Tensors:
        return self.trained.examples(inputs, "valid")

    def mapper(self, inputs: Inputs) -> RowMapper:
        return _TitleScorer(self.trained.recommender(inputs, inputs[self.trained.name]).model)

    def finish(self, inputs: Inputs, results: Tensors) -> Output:
        rows = self.rows(inputs)
        losses = {
            w: float(shortlist_loss(rows, results["log_probs"], w).mean()) for w in sorted(self.weights)
        }
        weight = min(losses, key=losses.__getitem__)
        report = {"weight": weight} | {f"loss_at/{w:g}": loss for w, loss in losses.items()}
        return Output({"weight": torch.tensor(weight, dtype=torch.float64)}, report)

    def recommender(self, inputs: Inputs, output: Tensors) -> Reranker:
        return self._weighted(output).recommender(inputs, inputs[self.trained.name])

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        return super().export(inputs, folder) | self.trained.export(inputs, folder)

    def restore(self, inputs: Inputs, folder: Path) -> Recommender:
        return self._weighted(inputs[self.name]).restore(inputs, folder)

    def _weighted(self, output: Tensors) -> TrainReranker:
        return self.trained.model_copy(update={"weight": float(output["weight"])})
