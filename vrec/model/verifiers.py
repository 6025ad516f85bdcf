"""The mixture of verifiers, which checks a thought and adjusts it (Eq. 5 to 10)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vrec.model.initialization import initialize_like_backbone
from vrec.model.settings import MixtureSettings


@dataclass(frozen=True)
class Verdict:
    """What n verifiers say of thoughts [..., d]."""

    adjusted: Tensor  # r* [..., d]
    weights: Tensor  # w [..., n]
    log_probs: Tensor  # log p [..., n, most classes]; −inf past a verifier's own classes
    entropy: Tensor  # H [..., n], in nats
    certainty: Tensor  # ln d_i − H [..., n], zero for a uniform prediction
    guidance: Tensor  # g [..., n, d]
    pull: Tensor  # c [..., n], how far each verifier moves the thought towards its g

    @staticmethod
    def stack(steps: Sequence[Verdict]) -> Verdict:
        """Verdicts on m thoughts [B, d] as one verdict on [B, m, d]."""
        return Verdict(
            *(torch.stack([getattr(step, part.name) for step in steps], 1) for part in fields(steps[0]))
        )


class _Prototypes(nn.Linear):
    """A verifier's last layer, whose rows are the prototypes of its groups (Eq. 9)."""

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        # ZeRO-3 holds the whole weight only during this call, so the row is picked here.
        logits = super().forward(features)
        return logits, F.embedding(logits.argmax(-1), self.weight)


def _verifier(width: int, classes: int, settings: MixtureSettings) -> nn.Sequential:
    """d → classes, or d → width → … → d → classes, so that prototypes are always d wide."""
    sizes = [width, *[settings.width] * settings.depth, width] if settings.depth else []
    hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*hidden, _Prototypes(width, classes))


class MixtureOfVerifiers(nn.Module):
    """One verifier for each aspect, which predicts one of `classes[i]` groups, and their router."""

    max_entropy: Tensor

    def __init__(self, width: int, classes: Sequence[int], settings: MixtureSettings) -> None:
        super().__init__()
        self.settings = settings
        self.most_classes = max(classes)
        self.aspects = nn.ModuleList(_verifier(width, count, settings) for count in classes)
        self.router = nn.Linear(width, len(classes)) if settings.router and len(classes) > 1 else None
        self.max_entropy = nn.Buffer(torch.tensor([math.log(count) for count in classes]), persistent=False)
        initialize_like_backbone(self)

    def forward(self, thoughts: Tensor) -> Verdict:
        weights = self._route(thoughts)
        log_probs, entropies, prototypes = [], [], []
        for index, verifier in enumerate(self.aspects):
            scaled = weights[..., index, None] * thoughts if self.settings.scale_input else thoughts
            logits, prototype = verifier(scaled.to(thoughts.dtype))
            log_p = logits.float().log_softmax(-1)
            log_probs.append(F.pad(log_p, (0, self.most_classes - log_p.shape[-1]), value=-torch.inf))
            entropies.append(-(log_p.exp() * log_p).sum(-1))  # Eq. 8
            prototypes.append(prototype)
        entropy, guidance = torch.stack(entropies, -1), torch.stack(prototypes, -2)
        if self.settings.match_norms:
            guidance = F.normalize(guidance, dim=-1) * thoughts.norm(dim=-1)[..., None, None]

        if self.settings.adjustment == "confidence":
            pull = 1 / entropy.clamp(min=1)  # c_i = min(1, 1/H_i), with a finite gradient at H = 0
        else:
            pull = (weights * entropy / self.max_entropy).sum(-1, keepdim=True).expand_as(entropy)
        # Eq. 10, made bounded: r* = Σ_i w_i [(1 − c_i) r + c_i g_i]
        adjusted = thoughts + ((weights * pull)[..., None] * (guidance - thoughts[..., None, :])).sum(-2)
        return Verdict(
            adjusted=adjusted.to(thoughts.dtype),
            weights=weights,
            log_probs=torch.stack(log_probs, -2),
            entropy=entropy,
            certainty=self.max_entropy - entropy,
            guidance=guidance,
            pull=pull,
        )

    def _route(self, thoughts: Tensor) -> Tensor:
        if self.router is None:
            count = len(self.aspects)
            return torch.full((*thoughts.shape[:-1], count), 1 / count, device=thoughts.device)
        return self.router(thoughts).float().softmax(-1)
