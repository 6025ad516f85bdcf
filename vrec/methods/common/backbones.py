"""What all methods with a language model share: defaults that suit it, and how it is pinned and exported."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_validator
from torch import nn

from vrec.methods.interface import Method
from vrec.model.backbone import Backbone
from vrec.model.loading import pinned
from vrec.model.settings import SCRATCH, BackboneSettings, LoraSettings
from vrec.settings import merged
from vrec.tensors import Tensors

_FOLDER = "backbone"


class BackboneMethod(Method):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    """Each class's go on top of its parents'."""

    model: BackboneSettings

    @model_validator(mode="before")
    @classmethod
    def _suit_the_backbone(cls, values: dict[str, Any]) -> dict[str, Any]:
        model = values.get("model")
        pretrained = isinstance(model, Mapping) and model.get("backbone", SCRATCH) != SCRATCH
        names = "DEFAULTS", "PRETRAINED_DEFAULTS" if pretrained else "SCRATCH_DEFAULTS"
        layers = [vars(parent).get(name, {}) for parent in reversed(cls.__mro__) for name in names]
        return reduce(merged, [*layers, values], {"model": {}})

    def labels(self) -> list[str]:
        return [
            "a small backbone trained from scratch" if self.model.backbone == SCRATCH else self.model.backbone
        ]

    def checked(self, k: int) -> Self:
        return self.model_copy(
            update={"model": self.model.model_copy(update=dict(pinned(self.model.source)))}
        )


def exported(model: nn.Module, output_weight: nn.Parameter, folder: Path) -> Tensors:
    """Save the `backbone` of `model` as a Hugging Face model in `folder`. Returns the other weights."""
    assert isinstance(model.backbone, Backbone)
    model.backbone.with_output_layer(output_weight).save_pretrained(folder / _FOLDER)
    return {
        name: weight.detach()
        for name, weight in model.named_parameters()
        if not name.startswith("backbone.") and weight is not output_weight
    }


def restored[Kind: BackboneSettings](settings: Kind, folder: Path) -> Kind:
    """`settings` with the backbone that `exported` saved, whose adapters are merged."""
    return settings.model_copy(
        update={"backbone": str(folder / _FOLDER), "revision": None, "lora": LoraSettings()}
    )
