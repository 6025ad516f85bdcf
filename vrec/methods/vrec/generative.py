"""What the methods that generate an item's tokens share with VRec."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from vrec.errors import SettingError
from vrec.methods.common.backbones import BackboneMethod
from vrec.methods.interface import INITIAL, Facts, Method, Schedule, Stage
from vrec.methods.vrec.reinforcement import Reinforce, ReinforcementSettings
from vrec.methods.vrec.settings import plain
from vrec.methods.vrec.stages import Tokenise, TrainReasoner
from vrec.model.settings import SCRATCH, DecodingSettings, ModelSettings


class GenerativeMethod(BackboneMethod):
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("decoding",)
    # A new model cannot read an instruction, and learns faster if a title has the same tokens in both roles.
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"prompt": {"instruction": "", "item": "{title}\n", "cue": "?", "target": "{title}\n"}}
    }

    model: ModelSettings
    decoding: DecodingSettings = DecodingSettings()

    @model_validator(mode="after")
    def _no_penalty_on_true_probabilities(self) -> Self:
        if self.model.softmax == "catalogue" and self.decoding.length_penalty:
            raise ValueError(
                "decoding.length_penalty must be 0 when model.softmax is catalogue. "
                "Set it to 0, or set model.softmax=vocabulary"
            )
        return self

    def labels(self) -> list[str]:
        return [*super().labels(), f"{self.model.softmax} softmax", f"m={self.model.reasoning_steps}"]

    def checked(self, k: int) -> Self:
        if k > self.decoding.beams:
            raise SettingError(
                f"decoding.beams: {self.decoding.beams} beams cannot rank the {k} items that "
                f"evaluation.cutoffs asks for. Set decoding.beams={k} or more."
            )
        return super().checked(k)

    def shared(self, seed: int) -> dict[str, Any]:
        """The fields that every stage which trains the model has."""
        return {"model": self.model, "decoding": self.decoding, "seed": seed}


class TitleMethod(GenerativeMethod):
    """It generates titles, and starts with a supervised warm-up. Such methods can share weights."""

    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "model": {"dropout": 0.3},
        "warmup": {"epochs": 8, "learning_rate": 7e-4, "weight_decay": 0.5, "patience": 2},
    }
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "warmup": {"epochs": 3, "learning_rate": 3e-4, "chain_rows": True}
    }

    warmup: Schedule

    def misfit(self, trained: Method) -> str | None:
        if not isinstance(trained, TitleMethod):
            return "they are another method's"
        # A scratch backbone's tokenizer is fitted on its prompt, so the same weights would mean other tokens.
        for name in (
            ("backbone", "scratch", "prompt") if self.model.backbone == SCRATCH else ("backbone", "lora")
        ):
            if getattr(self.model, name) != getattr(trained.model, name):
                return f"model.{name} differs, and must be as it was there"
        if not self.warmup.epochs and self.model.reasoning_steps:
            if not trained.model.reasoning_steps:
                return "they have no thought head, so warmup.epochs must be at least 1"
            if self.model.placeholder and not trained.model.placeholder:
                return "they have no placeholder, so warmup.epochs must be at least 1"
        return None

    @property
    def fits_any_catalogue(self) -> bool:
        return self.model.backbone != SCRATCH

    def check_inference(self, trained: Self) -> None:
        if self.model.reasoning_steps and not trained.model.reasoning_steps:
            raise SettingError(
                "model.reasoning_steps: a model trained with m=0 has no thought head. Keep it 0."
            )

    def tokenising(self) -> Stage:
        return Tokenise(name="tokens", source=self.model.source, prompt=self.model.prompt)

    def warming(self, facts: Facts, seed: int, rl: ReinforcementSettings | None = None) -> Lineage:
        """The warm-up and LatentR3's reinforcement stage, those of them that have epochs."""
        lineage = Lineage((INITIAL,) if facts.has_initial_weights else (), self.shared(seed))
        lineage.train(TrainReasoner, "warmup", self.warmup)
        if not lineage.weights:
            raise SettingError(_NOTHING_TO_TRAIN)
        if rl is not None and self.model.reasoning_steps:
            lineage.train(Reinforce, "rl", rl, exploration=rl.exploration)
        return lineage


_NOTHING_TO_TRAIN = "warmup.epochs can be 0 only with init_from and a later stage to train. Raise it."


class Lineage:
    """Stages that train one model, each from the weights of those before it."""

    def __init__(self, weights: tuple[str, ...], fields: dict[str, Any]) -> None:
        self.weights, self.fields = weights, fields
        self.stages: list[TrainReasoner] = []

    def train(self, kind: type[TrainReasoner], name: str, schedule: Schedule, **fields: Any) -> None:
        """Add a stage, unless it has no epochs."""
        if schedule.epochs:
            self.stages.append(
                kind(name=name, schedule=plain(schedule), after=self.weights, **self.fields | fields)
            )
            self.weights += (name,)

    @property
    def last(self) -> TrainReasoner:
        if not self.stages:
            raise SettingError(_NOTHING_TO_TRAIN)
        return self.stages[-1]
