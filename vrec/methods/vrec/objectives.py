"""VRec's losses: L_r for the warm-up, L_v for the verifiers, and L_r + βL_v + γL_m for both together.

Rows may carry the target's `groups` [B, n] and a `positive` flag; without the flag, all are positive.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from vrec.methods.interface import Objective, RowCosts
from vrec.methods.vrec.settings import LossSettings
from vrec.model.batch import INDEX_HEADROOM, ROWS, Batch
from vrec.model.losses import group_cross_entropy, misplaced_certainty, monotonicity
from vrec.model.reasoner import Reasoner, Reasoning
from vrec.model.verifiers import MixtureOfVerifiers, Verdict
from vrec.tensors import Tensors

_LOGIT_ACTIVATION_COUNT = 4  # a logit's fp32 log-softmax and its gradient, in values of 2 bytes


def estimate_reasoner_costs(model: Reasoner, histories: Tensor, items: Tensor, copies: int = 1) -> RowCosts:
    """Return the costs of rows in which each of `copies` scores the titles of `items` [B, K]."""
    backbone, step_count = model.backbone, model.settings.reasoning_steps
    activation_count = backbone.estimate_training_activations()
    history_lengths = model.get_history_lengths(histories)
    logit_count = len(model.token_head.weight) if model.token_head.whole_vocabulary else 0
    title_token_cost = 1 + _LOGIT_ACTIVATION_COUNT * logit_count / activation_count
    title_costs = model.get_title_lengths(items).sum(1) * title_token_cost
    # Each pass after the first gathers the keys and values of its row's whole prompt.
    key_counts = history_lengths + model.collator.fixed_length
    if backbone.execution.static:  # padded beyond the longest row of a micro-batch
        key_counts = torch.full_like(key_counts, int(INDEX_HEADROOM * np.quantile(key_counts.numpy(), 0.99)))
    gathered_keys = max(step_count, 1) * key_counts
    gather_costs = gathered_keys * backbone.estimate_gathered_activations() / activation_count
    overheads = len(model.prompts.cue) + copies * (step_count + 1 + title_costs + gather_costs)
    return RowCosts(history_lengths, overheads.ceil().long(), activation_count)


class ReasonerObjective(Objective):
    """L_r, the mean negative log-likelihood of target tokens, and the verifiers' terms if there are any."""

    HAS_STATIC_SHAPES = True

    model: Reasoner

    def __init__(self, model: Reasoner, loss: LossSettings, aspects: Sequence[str] = ()) -> None:
        coefficients = {"recommendation": 1.0}
        if aspects:
            gamma = loss.gamma * (loss.beta if loss.monotonicity == "released" else 1)
            coefficients |= {
                "verifier": loss.beta,
                "negatives": loss.beta * loss.alpha,
                "monotonicity": gamma,
            }
        super().__init__(model, coefficients)
        self.loss, self.aspects = loss, aspects

    def collate(self, rows: Tensors) -> Batch:
        items = self.get_scored_items(rows).numpy()
        batch = self.model.collator.collate(rows["history"].numpy(), items, truncate=True)
        for name, column in rows.items():
            if name != "history":
                batch.add(name, column, ROWS)
        return batch

    def forward(self, rows: Tensors) -> Tensors:
        reasoning = self.model.reason(rows)
        terms = self.recommendation(reasoning, rows)
        if reasoning.verdict is not None:
            exponential = self.loss.monotonicity == "released"
            terms["monotonicity"] = monotonicity(reasoning.verdict, exponential=exponential)
            terms |= _verifier_terms(reasoning.verdict, rows, self.loss)
            terms |= _verifier_statistics(reasoning.verdict, reasoning.thoughts, rows, self.aspects)
        return terms

    def get_scored_items(self, rows: Tensors) -> Tensor:
        """Return the items [B, K] whose titles each row scores."""
        return rows["target"][:, None]

    def recommendation(self, reasoning: Reasoning, rows: Tensors) -> Tensors:
        title_loss = -self.model.score_titles(reasoning).log_probs[:, 0]
        return {"recommendation": title_loss, "title_nll": title_loss}

    def counts(self, rows: Tensors) -> Tensors:
        return {"recommendation": self.model.get_title_lengths(rows["target"])} | _verifier_counts(rows)

    def estimate_costs(self, rows: Tensors) -> RowCosts:
        return estimate_reasoner_costs(self.model, rows["history"], self.get_scored_items(rows))

    def checkpoint_activations(self) -> None:
        self.model.backbone.checkpoint_activations()


class VerifierObjective(Objective):
    """L_v on collected `thoughts` [B, m, d], with no backbone."""

    def __init__(self, verifiers: MixtureOfVerifiers, loss: LossSettings, aspects: Sequence[str]) -> None:
        # Named as in a Reasoner, so that the trained weights load straight into one.
        super().__init__(nn.ModuleDict({"verifiers": verifiers}), {"verifier": 1.0, "negatives": loss.alpha})
        self.loss, self.aspects = loss, aspects

    def forward(self, rows: Tensors) -> Tensors:
        thoughts = rows["thoughts"].to(next(self.parameters()).dtype)
        verdict = self.model.get_submodule("verifiers")(thoughts)
        return _verifier_terms(verdict, rows, self.loss) | _verifier_statistics(
            verdict, thoughts, rows, self.aspects
        )

    def counts(self, rows: Tensors) -> Tensors:
        return _verifier_counts(rows)

    def selection_loss(self, terms: dict[str, float]) -> float:
        return terms["total"]  # here the total is L_v itself


def _positive(rows: Tensors) -> Tensor:
    return rows["positive"] if "positive" in rows else torch.ones_like(rows["target"], dtype=torch.bool)


def _verifier_counts(rows: Tensors) -> Tensors:
    """Positives are scarce, so the two kinds of row are averaged separately."""
    return {"verifier": _positive(rows), "negatives": ~_positive(rows)}


def _verifier_terms(verdict: Verdict, rows: Tensors, loss: LossSettings) -> Tensors:
    return {
        "verifier": group_cross_entropy(verdict, rows["groups"], by_router=loss.weigh_by_router)
        * _positive(rows),
        "negatives": misplaced_certainty(verdict) * ~_positive(rows),
    }


@torch.no_grad()
def _verifier_statistics(
    verdict: Verdict, thoughts: Tensor, rows: Tensors, aspects: Sequence[str]
) -> Tensors:
    """What shows whether verification is healthy: a collapsed router, a saturated pull, unequal norms."""
    statistics = {
        "pull": verdict.pull.mean((1, 2)),
        "pull_saturated": (verdict.pull >= 1).float().mean((1, 2)),
        "thought_norm": thoughts.float().norm(dim=-1).mean(1),
        "guidance_norm": verdict.guidance.float().norm(dim=-1).mean((1, 2)),
    }
    for step, entropy in enumerate(verdict.entropy.mean(2).T, start=1):
        statistics[f"entropy/step_{step}"] = entropy
    correct = verdict.log_probs[:, -1].argmax(-1) == rows["groups"]
    for index, aspect in enumerate(aspects):
        statistics[f"router_share/{aspect}"] = verdict.weights[..., index].mean(1)
        statistics[f"group_accuracy/{aspect}"] = correct[:, index].float()
    return statistics
