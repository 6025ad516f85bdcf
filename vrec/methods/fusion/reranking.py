"""An item scores log prior + weight · log p(its title | history, thoughts), in training and in ranking."""

from collections.abc import Sequence

from torch import Tensor

from vrec.methods.evidence.ranker import Prior, reordered
from vrec.methods.interface import Candidates, Check, Inputs
from vrec.methods.vrec.objectives import ReasonerObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.settings import LossSettings
from vrec.model.reasoner import Reasoner, Reasoning
from vrec.tensors import Tensors


def shortlist_loss(rows: Tensors, title_log_probs: Tensor, weight: float) -> Tensor:
    """The cross-entropy [B] of the `hit` among the items [B, K] that have this `prior`."""
    return -((rows["prior"] + weight * title_log_probs).log_softmax(1) * rows["hit"]).sum(1)


class RerankingObjective(ReasonerObjective):
    """VRec's joint loss, with `shortlist_loss` for L_r."""

    def __init__(self, model: Reasoner, loss: LossSettings, aspects: Sequence[str], weight: float) -> None:
        super().__init__(model, loss, aspects)
        self.weight = weight

    def recommendation(self, reasoning: Reasoning, rows: Tensors) -> Tensors:
        title_log_probs = self.model.score_titles(reasoning).log_probs
        return {
            "recommendation": shortlist_loss(rows, title_log_probs, self.weight),
            "prior_alone": shortlist_loss(rows, title_log_probs, 0),
        }

    def counts(self, rows: Tensors) -> Tensors:
        return super().counts(rows) | dict.fromkeys(("recommendation", "prior_alone"), rows["hit"].any(1))

    def get_scored_items(self, rows: Tensors) -> Tensor:
        return rows["items"]


class Reranker(TitleRecommender):
    def __init__(
        self, inputs: Inputs, plain: TitleRecommender, prior: Prior, depth: int, weight: float
    ) -> None:
        super().__init__(inputs, plain.model, plain.decoding, plain.aspects)
        self.prior, self.depth, self.weight = prior, min(depth, len(inputs.catalogue)), weight

    def explain(self, history: Tensor) -> list[list[Check]]:
        return super().explain(history) if self.weight else []

    def estimate_row_bytes(self, histories: Tensor, k: int) -> Tensor:
        return self.model.estimate_inference_bytes(histories, self.depth)

    def candidates(self, histories: Tensor, k: int, thoughts: Tensor | None = None) -> Candidates:
        scores = self.prior(histories)
        if self.weight:
            best, leaders = scores.topk(self.depth)
            tensors = self.model.prepare(histories, leaders, injects_thoughts=thoughts is not None)
            title_log_probs = self.model.score_titles(self.reason(tensors, thoughts)).log_probs
            scores = reordered(scores, leaders, (best + self.weight * title_log_probs).log_softmax(1))
        return Candidates.everything(scores)
