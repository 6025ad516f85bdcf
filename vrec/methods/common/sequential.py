"""Models that read item ids and score items by a dot product: GRU4Rec, Caser and SASRec."""

from abc import abstractmethod
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from vrec.methods.interface import (
    INITIAL,
    Candidates,
    Facts,
    Inputs,
    Method,
    Objective,
    RankingStage,
    Recommender,
    Schedule,
    Stage,
    TrainStage,
)
from vrec.settings import Settings
from vrec.tensors import Tensors, load_weights

ITEM_EMBEDDINGS = "items.weight"


class ScorerSettings(Settings):
    width: int = Field(64, ge=1)
    """The width of item embeddings."""
    dropout: float = Field(0.5, ge=0, lt=1)
    """The share of activations that training drops."""


class LossSettings(Settings):
    kind: Literal["softmax", "sampled"] = "softmax"
    """Cross-entropy over the whole catalogue, or the sampled loss of the method's own paper."""
    negatives: int = Field(1, ge=1)
    """Items sampled for each row of the sampled loss."""


class ScorerSchedule(Schedule):
    epochs: int = Field(30, ge=1)
    batch_size: int = Field(256, ge=1)
    weight_decay: float = Field(1e-5, ge=0)
    decay: Literal["decoupled", "l2"] = "l2"
    patience: int = Field(5, ge=1)  # a model can stay at popularity for a few epochs


class ItemScorer(nn.Module):
    def __init__(self, item_count: int, width: int) -> None:
        super().__init__()
        self.items = nn.Embedding(item_count, width)
        nn.init.normal_(self.items.weight, std=0.02)

    def encode(self, histories: Tensor) -> Tensor:
        """One state [B, d] for each of `histories`, which have PAD on the left."""
        raise NotImplementedError

    def as_targets(self, items: Tensor) -> Tensor:
        """What a state is multiplied by: [..., d]."""
        return self.items(items)

    def forward(self, histories: Tensor, items: Tensor | None = None) -> Tensor:
        """The logits of each row's `items` [B, any], or of the whole catalogue."""
        states = self.encode(histories).float()
        if items is not None:
            return torch.einsum("bd,bid->bi", states, self.as_targets(items).float())
        everything = torch.arange(self.items.num_embeddings, device=histories.device)
        return F.linear(states, self.as_targets(everything).float())

    def resume(self, weights: Tensors) -> None:
        """Take over another run's weights."""
        load_weights(self, weights)


class SoftmaxObjective(Objective):
    def __init__(self, model: ItemScorer) -> None:
        super().__init__(model, {"recommendation": 1.0})

    def forward(self, rows: Tensors) -> Tensors:
        logits = self.model(rows["history"])
        return {"recommendation": F.cross_entropy(logits, rows["target"], reduction="none")}


class SampledObjective(Objective):
    """Binary cross-entropy, of the target and of uniformly drawn items that are not in the row."""

    chances: Tensor

    def __init__(self, model: ItemScorer, negatives: int, popularity: Tensor) -> None:
        super().__init__(model, {"recommendation": 1.0})
        self.negatives = negatives
        self.chances = nn.Buffer(self.weigh(popularity).long().cumsum(0), persistent=False)

    def weigh(self, popularity: Tensor) -> Tensor:
        """Each item's chance of being drawn, as a whole number."""
        return torch.ones_like(popularity)

    def compare(self, target: Tensor, negatives: Tensor, counted: Tensor) -> Tensor:
        """Each row's loss, from the logits [B, 1] and [B, negatives]."""
        return F.softplus(-target[:, 0]) + (F.softplus(negatives) * counted).sum(1)

    def forward(self, rows: Tensors) -> Tensors:
        histories, targets = rows["history"], rows["target"][:, None]
        tickets = torch.randint(int(self.chances[-1]), (len(targets), self.negatives), device=targets.device)
        drawn = torch.searchsorted(self.chances, tickets, right=True)
        counted = (drawn[:, :, None] != torch.cat([histories, targets], 1)[:, None]).all(2)
        logits = self.model(histories, torch.cat([targets, drawn], 1))
        return {"recommendation": self.compare(logits[:, :1], logits[:, 1:], counted)}


class ScoringRecommender(Recommender):
    def __init__(self, inputs: Inputs, model: nn.Module) -> None:
        """`model` maps histories to the scores of the whole catalogue."""
        super().__init__(inputs.catalogue, inputs["train"])
        self.model = model

    def candidates(self, histories: Tensor, k: int) -> Candidates:
        return Candidates.everything(self.model(histories))


class TrainScorer(TrainStage, RankingStage):
    SAMPLED: ClassVar[type[SampledObjective]] = SampledObjective

    model: ScorerSettings
    loss: LossSettings = LossSettings()
    resumes: bool = False

    @abstractmethod
    def build(self, item_count: int, history_length: int) -> ItemScorer: ...

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train", "valid", *([INITIAL] if self.resumes else []))

    @property
    def is_stochastic(self) -> bool:
        return self.model.dropout > 0 or self.loss.kind == "sampled"

    def objective(self, inputs: Inputs) -> Objective:
        model = self._untrained(inputs)
        if self.resumes:
            model.resume(inputs[INITIAL])
        if self.loss.kind == "softmax":
            return SoftmaxObjective(model)
        return self.SAMPLED(model, self.loss.negatives, inputs.catalogue.counts(inputs["train"]["target"]))

    def scorer(self, inputs: Inputs, output: Tensors) -> ItemScorer:
        model = self._untrained(inputs)
        load_weights(model, output)
        return model

    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender:
        return ScoringRecommender(inputs, self.scorer(inputs, output))

    def _untrained(self, inputs: Inputs) -> ItemScorer:
        return self.build(len(inputs.catalogue), inputs["train"]["history"].shape[1])


class ScorerMethod(Method):
    STAGE: ClassVar[type[TrainScorer]]

    model: ScorerSettings
    loss: LossSettings = LossSettings()
    schedule: ScorerSchedule = ScorerSchedule()

    def stage(self, seed: int, *, resumes: bool = False) -> TrainScorer:
        """It is named after the method."""
        return self.STAGE(name=type(self).__name__.lower(), seed=seed, resumes=resumes, **dict(self))

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        return [self.stage(seed, resumes=facts.has_initial_weights)]

    def misfit(self, trained: Method) -> str | None:
        if not isinstance(trained, type(self)):
            return "they are another method's"
        same_size = trained.model.model_copy(update={"dropout": self.model.dropout}) == self.model
        return None if same_size else "every setting in model but dropout must be as it was there"

    def labels(self) -> list[str]:
        return ["sampled loss" if self.loss.kind == "sampled" else "full softmax"]
