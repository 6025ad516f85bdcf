"""What the training loop minimises, and for how long."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from vrec.model.batch import Batch
from vrec.settings import Settings
from vrec.tensors import Tensors, row_count


class Schedule(Settings):
    epochs: int = Field(3, ge=0)
    """The most passes over the training rows; 0 skips a stage that the method can do without."""
    batch_size: int = Field(128, ge=1)
    """Rows per update, over all workers."""
    chain_rows: bool = False
    """Keep rows whose histories extend each other in one batch, where they share their tokens."""
    learning_rate: float = Field(1e-3, gt=0)
    """AdamW's peak rate. It rises linearly, then falls linearly to zero at the last epoch."""
    ramp_steps: int = Field(20, ge=0)
    """Updates over which the rate rises."""
    weight_decay: float = Field(0.0, ge=0)
    """On matrices only."""
    decay: Literal["decoupled", "l2"] = "decoupled"
    """Shrink the weights directly, as AdamW does, or through the gradient, as Adam does."""
    max_gradient_norm: float = Field(1.0, ge=0)
    """Clip gradients to this norm; 0 does not clip."""
    patience: int = Field(1, ge=1)
    """Stop after this many epochs without a better validation score."""
    select: Literal["ndcg", "loss"] = "ndcg"
    """Keep the epoch with the best validation NDCG, or with the lowest main loss term."""


@dataclass(frozen=True)
class RowCosts:
    """The size of training rows in positions, from which the loop sizes its micro-batches."""

    lengths: Tensor  # [B], of which a row pays only for what it adds to the row that it extends
    overheads: Tensor  # [B], what a row shares with no other
    activation_count: int  # the values that one position keeps for the backward pass


class Objective(nn.Module):
    """A model with a loss made of named terms.

    `forward` gives each row's contribution to each term, and `counts` what the row adds to that term's
    denominator. The loop divides sums over the whole global batch, so slicing it never changes the update.
    """

    HAS_STATIC_SHAPES: ClassVar[bool] = False
    """Whether `collate` names the axes to pad and `forward` never reads a tensor, as CUDA graphs require."""

    def __init__(self, model: nn.Module, coefficients: dict[str, float]) -> None:
        """The total loss is Σ coefficient · term, and the first term is the main one.

        Terms without a coefficient are only logged. The stage stores the parameters of `model` that train.
        """
        super().__init__()
        self.model = model
        self.coefficients = coefficients

    def collate(self, rows: Tensors) -> Batch:
        """Return the input of `forward` for `rows`. It runs on the host, while the device is busy."""
        return Batch(dict(rows))

    def forward(self, rows: Tensors) -> Tensors:
        """Return each term's value [B] for each row, given the tensors of `collate` on the device."""
        raise NotImplementedError

    def counts(self, rows: Tensors) -> Tensors:
        """The counts [B] of the terms that are not plain means over rows."""
        return {}

    def selection_loss(self, terms: dict[str, float]) -> float:
        """What `select: loss` compares between epochs."""
        return terms[next(iter(self.coefficients))]

    def estimate_costs(self, rows: Tensors) -> RowCosts:
        """Return the costs of `rows`. Rows of similar length share a micro-batch."""
        lengths = torch.zeros(row_count(rows), dtype=torch.long)
        # A network of P parameters keeps about 1.5 P^(2/3) activations for each position.
        activation_count = 1.5 * sum(parameter.numel() for parameter in self.parameters()) ** (2 / 3)
        return RowCosts(lengths, lengths + 32, max(1, int(activation_count)))

    def checkpoint_activations(self) -> None:
        """Recompute activations in the backward pass, where the model is large enough to gain from it."""
