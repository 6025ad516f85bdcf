"""RQ-VAE: an item's code at each level is the entry nearest to what the levels above left unexplained."""

import math
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.common.autoencoder import Autoencoder
from vrec.methods.common.clustering import k_means
from vrec.methods.common.titles import TITLE_EMBEDDINGS, standardised
from vrec.methods.interface import Inputs, Objective, Schedule, TrainStage
from vrec.settings import Settings
from vrec.tensors import Tensors, lines_of

_BATCHES_IN_AN_EPOCH = 50
_MOST_ITEMS_TO_INITIALISE = 20_000


class QuantiserSchedule(Schedule):
    epochs: int = Field(20, ge=1)
    """Each passes over the catalogue often enough to make 50 updates."""
    batch_size: int = Field(1024, ge=1)
    patience: int = Field(20, ge=1)
    select: Literal["loss"] = "loss"


class QuantiserSettings(Settings):
    levels: int = Field(3, ge=1, le=16)
    """Codes for each item."""
    codes: int = Field(256, ge=2)
    """Entries in each level's codebook; fewer if the catalogue is smaller."""
    latent: int = Field(32, ge=1)
    """The width of an entry."""
    hidden: tuple[Annotated[int, Field(ge=1)], ...] = (512, 256, 128)
    """The encoder's hidden layers. The decoder mirrors them."""
    commitment: float = Field(0.25, ge=0)
    """The weight of the pull of an encoding towards its entry."""


class Quantised(NamedTuple):  # ZeRO-3 finds the tensors in a tuple, and not those in a dataclass
    codes: Tensor  # [B, levels]
    residuals: Tensor  # [B, levels, latent], what each level was given
    entries: Tensor  # [B, levels, latent], what it chose
    codebooks: Tensor  # [levels, codes, latent]

    @property
    def latents(self) -> Tensor:
        """The sum of the entries, with the gradient of the encoding."""
        encoded = self.residuals[:, 0]
        return encoded + (self.entries.sum(1) - encoded).detach()


class Quantiser(Autoencoder):
    def __init__(self, settings: QuantiserSettings, embeddings: Tensor) -> None:
        super().__init__(embeddings.shape[1], settings.hidden, settings.latent)
        self.codebooks = nn.Parameter(
            torch.zeros(settings.levels, min(settings.codes, len(embeddings)), settings.latent)
        )

    @torch.no_grad()
    def initialise(self, embeddings: Tensor, seed: int) -> None:
        """Each level by k-means."""
        residuals = self.encoder(embeddings[:: math.ceil(len(embeddings) / _MOST_ITEMS_TO_INITIALISE)])
        for codebook in self.codebooks:
            centres, labels = k_means(residuals, len(codebook), seed, starts=1)
            codebook.copy_(centres)
            residuals = residuals - centres[labels]

    def forward(self, embeddings: Tensor) -> Quantised:
        # A copy, since ZeRO-3 holds the whole parameter only during this call.
        residual, codebooks = self.encoder(embeddings).float(), self.codebooks.float().clone()
        levels = []
        for codebook in codebooks:
            code = torch.cdist(residual.detach(), codebook.detach()).argmin(1)
            entry = lines_of(codebook, code)
            levels.append((code, residual, entry))
            residual = residual - entry.detach()
        codes, residuals, entries = (torch.stack(part, 1) for part in zip(*levels, strict=True))
        return Quantised(codes, residuals, entries, codebooks)


class QuantiserObjective(Objective):
    model: Quantiser
    embeddings: Tensor

    def __init__(self, model: Quantiser, embeddings: Tensor, commitment: float) -> None:
        super().__init__(model, {"reconstruction": 1.0, "codebook": 1.0, "commitment": commitment})
        self.embeddings = nn.Buffer(embeddings, persistent=False)

    def forward(self, rows: Tensors) -> Tensors:
        embeddings = self.embeddings[rows["item"]].to(self.model.codebooks.dtype)
        quantised = self.model(embeddings)
        decoded = self.model.decoder(quantised.latents.to(embeddings.dtype))
        return {
            "reconstruction": F.mse_loss(decoded, embeddings, reduction="none").mean(1),
            "codebook": (quantised.entries - quantised.residuals.detach()).square().mean((1, 2)),
            "commitment": (quantised.entries.detach() - quantised.residuals).square().mean((1, 2)),
        } | self.regularisers(quantised, rows["item"])

    def regularisers(self, quantised: Quantised, items: Tensor) -> Tensors:
        return {}


class TrainQuantiser(TrainStage):
    """Its rows are the catalogue's items. It reads no interactions, so it validates on the same items."""

    quantiser: QuantiserSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return (TITLE_EMBEDDINGS,)

    @property
    def is_stochastic(self) -> bool:
        return False

    def rows(self, inputs: Inputs, split: str) -> Tensors:
        count = len(inputs.catalogue)
        repeats = (
            math.ceil(_BATCHES_IN_AN_EPOCH * self.schedule.batch_size / count) if split == "train" else 1
        )
        return {"item": torch.arange(count).repeat(repeats)}

    def objective(self, inputs: Inputs) -> Objective:
        return QuantiserObjective(*self.initialised(inputs), self.quantiser.commitment)

    def initialised(self, inputs: Inputs) -> tuple[Quantiser, Tensor]:
        embeddings = standardised(inputs[TITLE_EMBEDDINGS]["embeddings"])
        model = Quantiser(self.quantiser, embeddings)
        model.initialise(embeddings, self.seed)
        return model, embeddings
