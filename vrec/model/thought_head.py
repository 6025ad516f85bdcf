"""LatentR3's thought head: one attention head over the backbone's final states."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

ROTARY_BASE = 1000.0


class ThoughtContext(NamedTuple):
    """The final states that the head attends to, with their keys."""

    prompt_states: Tensor  # [N, d]
    prompt_mask: Tensor  # [B, N], true for the tokens of each row's prompt
    prompt_keys: Tensor | None = None  # [N, d], computed in the first step
    thought_states: tuple[Tensor, ...] = ()  # [B, d] for each earlier thought
    thought_keys: tuple[Tensor, ...] = ()


class ThoughtHead(nn.Module):
    """r = Σ_j softmax_j(⟨R_T q(h_T), R_j k(h_j)⟩ / √d) v(h_j), over the prompt and earlier thoughts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def forward(
        self, states: Tensor, positions: Tensor, context: ThoughtContext, prompt_positions: Tensor
    ) -> tuple[Tensor, ThoughtContext]:
        """Return the next thought [B, d] after each row's last `states` [B, d], and the extended context."""
        if context.prompt_keys is None:
            prompt_keys = rotate(self.key(context.prompt_states), prompt_positions)
            context = context._replace(prompt_keys=prompt_keys)
        else:
            prompt_keys = context.prompt_keys
            context = context._replace(
                thought_states=(*context.thought_states, states),
                thought_keys=(*context.thought_keys, rotate(self.key(states), positions)),
            )
        queries = rotate(self.query(states), positions) * states.shape[1] ** -0.5
        prompt_scores = torch.where(context.prompt_mask, queries @ prompt_keys.T, -torch.inf)
        thought_scores = [(queries * keys).sum(1, keepdim=True) for keys in context.thought_keys]
        weights = torch.cat([prompt_scores, *thought_scores], 1).softmax(1)
        prompt_weights, *thought_weights = weights.split([len(prompt_keys), *[1] * len(thought_scores)], 1)
        pooled = prompt_weights.contiguous() @ context.prompt_states
        for weight, thought_states in zip(thought_weights, context.thought_states, strict=True):
            pooled = pooled + weight * thought_states
        # v is affine and the weights sum to one, so it is applied once, after pooling.
        return self.value(pooled), context


def rotate(vectors: Tensor, positions: Tensor) -> Tensor:
    """Rotary encoding over the full width: coordinates i and i + d/2 turn by position / base^(2i/d)."""
    half = vectors.shape[-1] // 2
    angles = positions[:, None] * ROTARY_BASE ** -(torch.arange(half, device=vectors.device) / half)
    cos, sin = angles.cos().to(vectors.dtype), angles.sin().to(vectors.dtype)
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
