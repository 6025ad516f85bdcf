"""A small network that scores each shortlisted item from its features."""

from dataclasses import replace

from torch import Tensor, nn

from vrec.methods.evidence.shortlist import Shortlister
from vrec.methods.interface import Objective, RowCosts
from vrec.tensors import Tensors

_FARTHEST = 30  # in standard deviations


class Ranker(nn.Module):
    """It learns a correction to the rough score, and starts with none."""

    mean: Tensor
    spread: Tensor

    def __init__(self, scales: Tensors, width: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(scales["mean"], persistent=False)
        self.spread = nn.Buffer(scales["spread"], persistent=False)
        self.hidden = nn.Sequential(
            nn.Linear(len(self.mean), 2 * width), nn.SiLU(), nn.Linear(2 * width, width), nn.SiLU()
        )
        self.correction = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.correction.weight)

    def forward(self, features: Tensor) -> Tensor:
        """log p [B, K] of each item, given that the target is on the shortlist."""
        standard = ((features - self.mean) / self.spread).clamp(-_FARTHEST, _FARTHEST)
        corrections = self.correction(self.hidden(standard.to(self.correction.weight.dtype)))
        return (features[..., 0].float() + corrections[..., 0]).log_softmax(1)


class ShortlistObjective(Objective):
    """Cross-entropy over the shortlist, for rows with a `hit` [B, K] on it."""

    def __init__(self, model: Ranker) -> None:
        super().__init__(model, {"recommendation": 1.0})

    def forward(self, rows: Tensors) -> Tensors:
        return {"recommendation": -(self.model(rows["features"]) * rows["hit"]).sum(1)}

    def counts(self, rows: Tensors) -> Tensors:
        return {"recommendation": rows["hit"].any(1)}

    def estimate_costs(self, rows: Tensors) -> RowCosts:
        costs = super().estimate_costs(rows)
        return replace(costs, overheads=costs.lengths + rows["hit"].shape[1])


class Prior(nn.Module):
    """Scores [B, items] for histories: the ranker's for the shortlist, and below them the rough ones."""

    def __init__(self, shortlister: Shortlister, ranker: Ranker) -> None:
        super().__init__()
        self.shortlister, self.ranker = shortlister, ranker

    def forward(self, histories: Tensor) -> Tensor:
        shortlist, device = self.shortlister(histories), histories.device
        scores = self.ranker(shortlist.features.to(device))
        return reordered(shortlist.rough_scores.to(device), shortlist.items.to(device), scores)


def reordered(scores: Tensor, leaders: Tensor, new_scores: Tensor) -> Tensor:
    """`scores` [B, items] with new ones for their `leaders` [B, K]. The others shift to stay below these."""
    shift = new_scores.amin(1, keepdim=True) - scores.gather(1, leaders).amin(1, keepdim=True)
    return (scores + shift - 0.01).scatter(1, leaders, new_scores)
