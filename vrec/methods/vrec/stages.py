"""VRec's own stages: tokenise, warm up, collect thoughts, pre-train the verifiers, fine-tune jointly."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vrec.errors import DataError, SettingError
from vrec.methods.common.backbones import exported, restored
from vrec.methods.interface import (
    INITIAL,
    FitStage,
    Inputs,
    MapStage,
    Objective,
    Output,
    RankingStage,
    RowMapper,
    Stage,
    TrainStage,
)
from vrec.methods.vrec.objectives import ReasonerObjective, VerifierObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.settings import LossSettings
from vrec.model.lora import merge_adapters
from vrec.model.prompt import tokenise
from vrec.model.reasoner import Reasoner
from vrec.model.settings import (
    BackboneSource,
    DecodingSettings,
    MixtureSettings,
    ModelSettings,
    PromptSettings,
)
from vrec.model.verifiers import MixtureOfVerifiers
from vrec.tensors import PAD, Tensors, load_weights, row_count, stacked_rows


class Tokenise(FitStage):
    source: BackboneSource
    prompt: PromptSettings

    @property
    def needs(self) -> tuple[str, ...]:
        return ()

    def fit(self, inputs: Inputs) -> Output:
        tokens = tokenise(inputs.catalogue.titles, self.source, self.prompt)
        report = {
            "mean_target_tokens": float((tokens["targets"] != PAD).sum(1).float().mean()),
            "titles_cut": float(tokens["cut"].sum()),
            "distinct_targets": float(len(np.unique(tokens["targets"].numpy(), axis=0))),
        }
        return Output(tokens, report)


def _select_weights(model: nn.Module, outputs: list[Tensors]) -> Tensors:
    """Return the latest value in `outputs` of each weight that `model` can use.

    Another run's weights may have a thought head that m = 0 lacks, or verifiers of another shape.
    """
    selected: Tensors = {}
    for weights in outputs:
        for part, module in model.named_children():
            offered = {name: weight for name, weight in weights.items() if name.startswith(f"{part}.")}
            expected = {name: parameter.shape for name, parameter in module.named_parameters(part)}
            if part != "verifiers" or expected == {name: weight.shape for name, weight in offered.items()}:
                selected |= offered
    return selected


class _ReasonerStage(Stage):
    """A stage that builds the model and loads into it the weights of the stages in `after`, in turn."""

    model: ModelSettings
    after: tuple[str, ...] = ()
    aspects: tuple[str, ...] = ()
    mixture: MixtureSettings | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train", "valid", "tokens", *self.after, *(["groups"] if self.aspects else []))

    def _classes(self, inputs: Inputs) -> list[int]:
        return (inputs["groups"]["groups"].amax(0) + 1).tolist() if self.aspects else []

    def _reasoner(self, inputs: Inputs, latest: Tensors | None = None) -> Reasoner:
        outputs = [*(inputs[stage] for stage in self.after), latest or {}]
        # A stage that trained the backbone stored all of it, so the pretrained weights need not be read.
        is_overwritten = not self.model.lora.rank and any(
            name.startswith("backbone.") for output in outputs for name in output
        )
        classes, tokens = self._classes(inputs), inputs["tokens"]
        reasoner = Reasoner(self.model, tokens, classes, self.mixture, pretrained_weights=not is_overwritten)
        weights = _select_weights(reasoner, outputs)
        missing = [
            name
            for name, _ in reasoner.named_parameters()
            if name.startswith(("backbone.", "token_head.")) and name not in weights
        ]
        if is_overwritten and missing:
            raise DataError(f"The weights for stage {self.name} lack {len(missing)} tensors: {missing[:3]}.")
        load_weights(reasoner, weights)
        return reasoner

    def _trained_reasoner(self, inputs: Inputs, latest: Tensors) -> Reasoner:
        reasoner = self._reasoner(inputs, latest)
        if self.model.lora.rank:
            merge_adapters(reasoner)
        return reasoner


class TrainReasoner(_ReasonerStage, TrainStage, RankingStage):
    """The warm-up and joint fine-tuning; also pre-training as released, with `verifiers_only`."""

    loss: LossSettings = LossSettings()
    decoding: DecodingSettings
    verifiers_only: bool = False
    collected_flags: bool = False

    @property
    def needs(self) -> tuple[str, ...]:
        return (*super().needs, *(["collect"] if self.collected_flags else []))

    @property
    def is_stochastic(self) -> bool:
        return self.model.dropout > 0

    @property
    def thinks(self) -> bool:
        return self.model.reasoning_steps > 0

    def examples(self, inputs: Inputs, split: str) -> Tensors:
        return inputs[split]

    def rows(self, inputs: Inputs, split: str) -> Tensors:
        rows = dict(self.examples(inputs, split))
        if self.aspects:
            rows["groups"] = inputs["groups"]["groups"][rows["target"]]
        if self.collected_flags:
            rows["positive"] = inputs["collect"][f"{split}/positive"]
        return rows

    def objective(self, inputs: Inputs) -> Objective:
        reasoner = self._reasoner(inputs)
        if self.verifiers_only:
            reasoner.requires_grad_(False).get_submodule("verifiers").requires_grad_(True)
        return ReasonerObjective(reasoner, self.loss, self.aspects)

    def recommender(self, inputs: Inputs, output: Tensors) -> TitleRecommender:
        return TitleRecommender(inputs, self._trained_reasoner(inputs, output), self.decoding, self.aspects)

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        reasoner = self._trained_reasoner(inputs, inputs[self.name])
        heads = exported(reasoner, reasoner.token_head.weight, folder)
        return {name: inputs[name] for name in ("tokens", "groups") if name in self.needs} | {
            self.name: heads
        }

    def restore(self, inputs: Inputs, folder: Path) -> TitleRecommender:
        stage = self.model_copy(update={"model": restored(self.model, folder), "after": ()})
        return stage.recommender(inputs, inputs[self.name])


class PretrainVerifiers(TrainReasoner):
    """Stage 1 of the paper. The backbone is built only to validate the result."""

    collected_flags: bool = True

    @property
    def is_stochastic(self) -> bool:
        return False

    def rows(self, inputs: Inputs, split: str) -> Tensors:
        return super().rows(inputs, split) | {"thoughts": inputs["collect"][f"{split}/thoughts"]}

    def objective(self, inputs: Inputs) -> Objective:
        width = inputs["collect"]["train/thoughts"].shape[-1]
        verifiers = MixtureOfVerifiers(width, self._classes(inputs), self.mixture or MixtureSettings())
        objective = VerifierObjective(verifiers, self.loss, self.aspects)
        if INITIAL in self.after:
            load_weights(objective.model, _select_weights(objective.model, [inputs[INITIAL]]))
        return objective


class _Collector(RowMapper):
    def __init__(self, reasoner: Reasoner) -> None:
        super().__init__()
        self.reasoner = reasoner

    def estimate_row_bytes(self, rows: Tensors) -> Tensor:
        return self.reasoner.estimate_inference_bytes(rows["history"], title_count=1)

    def forward(self, rows: Tensors) -> Tensors:
        tensors = self.reasoner.prepare(rows["history"], rows["target"][:, None], checks_greedy=True)
        reasoning = self.reasoner.reason(tensors)
        scores = self.reasoner.score_titles(reasoning)
        return {
            "thoughts": reasoning.thoughts.float(),
            "log_prob": scores.log_probs[:, 0],
            "generated": scores.is_greedy[:, 0],
        }


class Collect(_ReasonerStage, MapStage):
    """Each row's thoughts, and whether they led to its target. Teacher forcing tells, with no search."""

    min_positive_share: float

    def rows(self, inputs: Inputs) -> Tensors:
        return stacked_rows([inputs["train"], inputs["valid"]])

    def mapper(self, inputs: Inputs) -> RowMapper:
        return _Collector(self._trained_reasoner(inputs, {}))

    def finish(self, inputs: Inputs, results: Tensors) -> Output:
        train_rows = row_count(inputs["train"])
        tensors: Tensors = {}
        report = {}
        for split, part in (("train", slice(train_rows)), ("valid", slice(train_rows, None))):
            generated = results["generated"][part]
            positive = topped_up(generated, results["log_prob"][part], self.min_positive_share)
            if not positive.any():
                raise SettingError(
                    f"pretrain.min_positive_share: the warmed-up model generates no {split} target, so the "
                    "verifiers have no positives. Raise this share above 0, or warm up for longer."
                )
            tensors |= {f"{split}/thoughts": results["thoughts"][part], f"{split}/positive": positive}
            report[f"{split}/generated"] = float(generated.sum())
            report[f"{split}/topped_up"] = float(positive.sum() - generated.sum())
            report[f"{split}/negatives"] = float((~positive).sum())
        return Output(tensors, report)


def topped_up(generated: torch.Tensor, log_probs: torch.Tensor, min_share: float) -> torch.Tensor:
    """The `generated` rows, and as many of the likeliest others as bring them to `min_share` of all rows."""
    order = log_probs.masked_fill(generated, torch.inf).argsort(descending=True, stable=True)
    return generated.index_fill(0, order[: math.ceil(round(min_share * len(generated), 6))], True)
