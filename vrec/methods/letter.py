"""LETTER (Wang et al., 2024): TIGER with codes that also agree with a collaborative model, and spread out."""

import math
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from vrec.methods.common.clustering import k_means
from vrec.methods.common.quantiser import (
    Quantised,
    Quantiser,
    QuantiserObjective,
    QuantiserSettings,
    TrainQuantiser,
)
from vrec.methods.common.sequential import ITEM_EMBEDDINGS
from vrec.methods.interface import Inputs, Objective, Stage
from vrec.methods.sasrec import SASRec
from vrec.methods.tiger import AssignCodes, Tiger
from vrec.settings import Settings
from vrec.tensors import Tensors, lines_of

_RIVALS = 1024


class LetterQuantiser(QuantiserSettings):
    levels: int = Field(4, ge=1, le=16)
    latent: int = Field(64, ge=1)
    """The width of an entry. It must be `sasrec.model.width`."""


class RegulariserSettings(Settings):
    alignment: float = Field(0.01, ge=0)
    """The weight of the loss that makes an item's quantised latent pick out its SASRec embedding."""
    diversity: float = Field(1e-4, ge=0)
    """The weight of the loss that makes a chosen entry pick out another of its cluster."""
    clusters: int = Field(10, ge=1)
    """Clusters of equal size in each codebook."""


def balanced_clusters(points: Tensor, clusters: int) -> Tensor:
    """Each point's cluster: k-means centres, each with room for an equal share of the points."""
    centres, _ = k_means(points, clusters, seed=0, starts=1)
    seats = torch.arange(len(points)) % clusters
    _, taken = linear_sum_assignment(torch.cdist(points.cpu(), centres).square()[:, seats].numpy())
    return seats[taken].to(points.device)


class LetterObjective(QuantiserObjective):
    collaborative: Tensor

    def __init__(
        self,
        model: Quantiser,
        embeddings: Tensor,
        commitment: float,
        collaborative: Tensor,
        loss: RegulariserSettings,
    ) -> None:
        super().__init__(model, embeddings, commitment)
        self.coefficients |= {"alignment": loss.alignment, "diversity": loss.diversity}
        self.collaborative, self.clusters = nn.Buffer(collaborative, persistent=False), loss.clusters

    def regularisers(self, quantised: Quantised, items: Tensor) -> Tensors:
        # The rivals are the batch's items, topped up so that a worker's small share of it has as many.
        extra = torch.randint(len(self.collaborative), (max(0, _RIVALS - len(items)),), device=items.device)
        others, places = torch.cat([items, extra]).unique(return_inverse=True)
        logits = quantised.latents @ self.collaborative[others].float().T
        levels = zip(quantised.codebooks, quantised.codes.T, strict=True)
        return {
            "alignment": F.cross_entropy(logits, places[: len(items)], reduction="none"),
            "diversity": torch.stack([self._diversity(*level) for level in levels]).mean(0),
        }

    def selection_loss(self, terms: dict[str, float]) -> float:
        return terms["total"]

    def _diversity(self, codebook: Tensor, codes: Tensor) -> Tensor:
        clusters = balanced_clusters(codebook.detach(), max(1, min(self.clusters, len(codebook) // 2)))
        itself = torch.eye(len(codebook), dtype=torch.bool, device=codes.device)
        log_probs = (codebook @ codebook.T).masked_fill(itself, -math.inf).log_softmax(1)
        mates = ((clusters[:, None] == clusters) & ~itself).float()[codes].multinomial(1)
        return -lines_of(log_probs, codes).gather(1, mates)[:, 0]


class TrainLetterQuantiser(TrainQuantiser):
    loss: RegulariserSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, "sasrec")

    @property
    def is_stochastic(self) -> bool:
        return True

    def objective(self, inputs: Inputs) -> Objective:
        collaborative = inputs["sasrec"][ITEM_EMBEDDINGS]
        return LetterObjective(*self.initialised(inputs), self.quantiser.commitment, collaborative, self.loss)


class AssignDistinctCodes(AssignCodes):
    def separated(self, codes: Tensor, last_residuals: Tensor, last_codebook: Tensor) -> Tensor:
        """Items that agree above the last level share out its entries at the least total distance.

        That is the limit of LETTER's Sinkhorn rounds, which cannot part items with equal embeddings.
        """
        codes = codes.clone()
        _, groups, sizes = F.pad(codes[:, :-1], (1, 0)).unique(dim=0, return_inverse=True, return_counts=True)
        for items in groups.argsort(stable=True).split(sizes.tolist()):
            if len(items) > 1:
                costs = torch.cdist(last_residuals[items], last_codebook).square()
                served, entries = linear_sum_assignment(costs.numpy())
                codes[items[served], -1] = torch.from_numpy(entries)
        return codes


class Letter(Tiger):
    CODES: ClassVar[type[AssignCodes]] = AssignDistinctCodes

    quantiser: LetterQuantiser = LetterQuantiser()
    loss: RegulariserSettings = RegulariserSettings()
    sasrec: SASRec = SASRec()

    @model_validator(mode="after")
    def _one_space(self) -> Self:
        if self.quantiser.latent != self.sasrec.model.width:
            raise ValueError(
                "quantiser.latent and sasrec.model.width must be equal, since their vectors meet"
            )
        return self

    def quantising(self, seed: int) -> list[Stage]:
        return [
            self.sasrec.stage(seed),
            TrainLetterQuantiser(
                name="quantiser",
                quantiser=self.quantiser,
                loss=self.loss,
                schedule=self.quantisation,
                seed=seed,
            ),
        ]


METHOD = Letter
