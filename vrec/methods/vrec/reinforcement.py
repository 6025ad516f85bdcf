"""LatentR3's reinforcement stage: noisy thoughts compete by the perplexity of the target after them."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from vrec.methods.interface import Inputs, Objective, RowCosts, Schedule
from vrec.methods.vrec.objectives import estimate_reasoner_costs
from vrec.methods.vrec.stages import TrainReasoner
from vrec.model.batch import Batch
from vrec.model.reasoner import Reasoner
from vrec.settings import Settings
from vrec.tensors import Tensors


class ExplorationSettings(Settings):
    paths: int = Field(8, ge=2, le=256)
    """Copies of each prompt. The first thinks without noise."""
    noise: float = Field(1.5, gt=0)
    """The standard deviation of the noise that is added to every thought of the others."""
    baseline_rows: int = Field(2, ge=1)
    """Rows that share a baseline, their mean noise-free reward, and the norm of their advantages."""


class ReinforcementSettings(Schedule, ExplorationSettings):
    epochs: int = Field(1, ge=0)
    batch_size: int = Field(32, ge=1)
    learning_rate: float = Field(1e-4, gt=0)
    ramp_steps: int = Field(200, ge=0)

    @property
    def exploration(self) -> ExplorationSettings:
        return ExplorationSettings(**self.model_dump(include=set(ExplorationSettings.model_fields)))


def advantages(rewards: Tensor, baseline_rows: int) -> Tensor:
    """A = (R − b) / ‖R − b‖ for `rewards` [B, paths], whose first path has no noise. NaN pads."""
    count, paths = rewards.shape
    padded = F.pad(rewards, (0, 0, 0, -count % baseline_rows), value=torch.nan).view(-1, baseline_rows, paths)
    gaps = (padded - padded[:, :, :1].nanmean(1, keepdim=True)).nan_to_num(0.0)
    return (gaps / (gaps.norm(dim=(1, 2), keepdim=True) + 1e-6)).flatten(0, 1)[:count]


class ReinforcementObjective(Objective):
    """With one update a batch, GRPO's ratio is 1, and its gradient that of −mean_k A_k mean_t log p."""

    HAS_STATIC_SHAPES = True

    model: Reasoner

    def __init__(self, model: Reasoner, exploration: ExplorationSettings) -> None:
        super().__init__(model, {"policy": 1.0})
        self.exploration = exploration

    def collate(self, rows: Tensors) -> Batch:
        paths = self.exploration.paths if self.training else 1
        histories, items = rows["history"].numpy(), rows["target"][:, None].numpy()
        return self.model.collator.collate(histories, items, copies=paths, truncate=True)

    def forward(self, rows: Tensors) -> Tensors:
        paths, lengths = self.exploration.paths if self.training else 1, rows["title_lengths"]
        is_noisy = (torch.arange(len(lengths), device=lengths.device) % paths > 0)[:, None]

        def perturb(step: int, thought: Tensor) -> Tensor:
            return thought + self.exploration.noise * torch.randn_like(thought) * is_noisy

        log_probs = self.model.score_titles(self.model.reason(rows, perturb)).log_probs
        per_token = (log_probs / lengths.clamp(min=1)).view(-1, paths)
        is_padding = lengths.view(-1, paths) == 0
        rewards = -(-per_token.detach().double()).exp().masked_fill(is_padding, torch.nan)
        return {
            "policy": -(advantages(rewards, self.exploration.baseline_rows).float() * per_token).mean(1),
            "recommendation": -per_token[:, 0],
        }

    def selection_loss(self, terms: dict[str, float]) -> float:
        return terms["recommendation"]

    def estimate_costs(self, rows: Tensors) -> RowCosts:
        targets = rows["target"][:, None]
        return estimate_reasoner_costs(self.model, rows["history"], targets, self.exploration.paths)

    def checkpoint_activations(self) -> None:
        self.model.backbone.checkpoint_activations()


class Reinforce(TrainReasoner):
    """Only the thought head trains."""

    exploration: ExplorationSettings

    @property
    def is_stochastic(self) -> bool:
        return True

    def objective(self, inputs: Inputs) -> Objective:
        reasoner = self._reasoner(inputs)
        reasoner.backbone.dropout = 0.0  # paths must differ by their thoughts alone
        reasoner.requires_grad_(False).get_submodule("thought_head").requires_grad_(True)
        return ReinforcementObjective(reasoner, self.exploration)
