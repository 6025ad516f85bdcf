"""The weighted loss of a micro-batch, computed eagerly or by replaying a graph of both of its passes."""

from typing import Any

import torch
from torch import Tensor, nn

from vrec.methods.interface import Objective
from vrec.model.batch import ROWS, Batch, ShapeBuckets
from vrec.model.graphs import GraphRunner
from vrec.tensors import Tensors

_ROW_WEIGHTS, _TERM_WEIGHTS = "loss/row_weights", "loss/term_weights"


def add_loss_weights(batch: Batch, row_weights: Tensor, term_weights: list[float]) -> None:
    """Add the weight of each row, and of the sum of each term in `Objective.coefficients`."""
    batch.add(_ROW_WEIGHTS, row_weights, ROWS)
    batch.add(_TERM_WEIGHTS, torch.tensor(term_weights))


class LossModule(nn.Module):
    """The module that DeepSpeed trains.

    With `capture`, the forward call replays the backward pass too. DeepSpeed's hooks do not run in a replay,
    so the returned loss hands them the finished gradients when it is differentiated.
    """

    def __init__(self, objective: Objective, device: torch.device, *, capture: bool) -> None:
        super().__init__()
        self.objective, self._device, self.capture = objective, device, capture
        self.buckets, self.graphs = ShapeBuckets(), GraphRunner(device)
        self._term_names: list[str] = []
        self._gradient_buffer: Tensor | None = None
        self._gradients: list[Tensor | None] = []

    def forward(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """Return the loss of a `batch` that has its loss weights, and each term's sum over the rows."""
        if self.capture and torch.is_grad_enabled():
            # Also where this rank runs eagerly: ZeRO-2 reduces gradients in the order in which they arrive,
            # and that order must be the same on all ranks.
            parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
            if self._gradient_buffer is None:
                self._gradient_buffer = parameters[0].new_zeros(sum(map(Tensor.numel, parameters)))
            sums = self._run_both_passes(batch)["sums"].clone()
            loss = _StoredGradients.apply(self._gradients, *parameters)
        else:
            loss, sums = self._compute_loss(self.objective, batch.to(self._device))
        return loss, dict(zip(self._term_names, sums, strict=True))

    def _run_both_passes(self, batch: Batch) -> Tensors:
        sizes = self.buckets.select(batch)
        if sizes is None:
            self.graphs.clear()  # this batch is larger than every bucket, and needs their memory
            return self._compute_gradients(batch.to(self._device))
        shapes, token_count = batch.get_shapes(sizes), batch.count_tokens(sizes)
        return self.graphs.run(self._compute_gradients, batch.tensors, shapes, token_count)

    def release_memory(self) -> None:
        self.graphs.clear()
        self._gradient_buffer, self._gradients = None, []

    def _compute_loss(self, objective: Any, tensors: Tensors) -> tuple[Tensor, Tensor]:
        inputs = dict(tensors)
        row_weights, term_weights = inputs.pop(_ROW_WEIGHTS), inputs.pop(_TERM_WEIGHTS)
        terms = objective(inputs)
        self._term_names = list(terms)
        sums = (torch.stack([values.float() for values in terms.values()]) * row_weights).sum(1)
        # A term whose coefficient is 0 is left out, so that a value that is not finite cannot spread.
        weighted = [
            term_weights[index] * (terms[name].float() * row_weights).sum()
            for index, (name, coefficient) in enumerate(self.objective.coefficients.items())
            if coefficient
        ]
        return torch.stack(weighted).sum(), sums.detach()

    def _compute_gradients(self, tensors: Tensors) -> Tensors:
        """Run both passes, and leave the gradients in the buffer, outside the graphs' memory pool."""
        assert self._gradient_buffer is not None
        # The parameters' own autograd nodes are bound to the default stream, which a capture cannot use.
        aliases: Tensors = {
            name: nn.Parameter(parameter.detach())
            for name, parameter in self.objective.named_parameters()
            if parameter.requires_grad
        }
        loss, sums = self._compute_loss(
            lambda inputs: torch.func.functional_call(self.objective, aliases, (inputs,)), tensors
        )
        gradients = torch.autograd.grad(loss, list(aliases.values()), allow_unused=True)
        targets = self._gradient_buffer.split([alias.numel() for alias in aliases.values()])
        self._gradients = [
            None if gradient is None else target.view(gradient.shape).copy_(gradient)
            for target, gradient in zip(targets, gradients, strict=True)
        ]
        return {"sums": sums, "gradients": self._gradient_buffer}


class _StoredGradients(torch.autograd.Function):
    """A scalar whose gradient with respect to `parameters` is `gradients`. It must not be scaled."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        # The list keeps a reference to each gradient, so autograd copies it instead of adopting the buffer.
        context.gradients = gradients
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients
