"""A trained model as one folder of safetensors and JSON.

model.json            the format's version, the method's settings and the protocol
items.json            the catalogue
tensors.safetensors   weights, token ids, groups, and each item's count in training; no user's rows
backbone/             for a language model: an ordinary Hugging Face folder
"""

import json
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vrec.data.catalogue import Catalogue
from vrec.errors import DataError
from vrec.methods import find_method
from vrec.methods.interface import Facts, Inputs, RankingStage
from vrec.recommending import Model, Protocol
from vrec.settings import Settings
from vrec.tensors import Tensors, section, sections

FORMAT = 1
"""The version of an export. Raise it only together with a migration."""


class Card(Settings):
    """The contents of model.json."""

    format: int = FORMAT
    method: str
    settings: dict[str, Any]
    facts: Facts
    protocol: Protocol
    run_id: str
    labels: list[str]

    def ranker(self) -> RankingStage:
        stage = find_method(self.method)(**self.settings).stages(self.facts, seed=0)[-1]
        assert isinstance(stage, RankingStage)
        return stage


def save(folder: Path, card: Card, inputs: Inputs) -> None:
    """Write the model that `inputs`, the outputs of its run's stages, hold."""
    train = inputs["train"]
    parts = card.ranker().export(inputs, folder)
    parts["train"] = {"counts": inputs.catalogue.counts(train["target"]), "history": train["history"][:0]}
    tensors = {name: value.contiguous() for name, value in sections(parts).items()}
    safetensors.torch.save_file(tensors, folder / "tensors.safetensors")
    (folder / "items.json").write_text(json.dumps(asdict(inputs.catalogue), ensure_ascii=False), "utf-8")
    (folder / "model.json").write_text(card.model_dump_json(indent=2), "utf-8")


def load(folder: str | Path, device: str | None = None) -> Model:
    """The model that `vrec export` wrote. It needs no Ray, no store and no network."""
    folder = Path(folder).expanduser().resolve()
    try:
        contents = json.loads((folder / "model.json").read_bytes())
        if contents["format"] > FORMAT:
            raise DataError(
                f"{folder} has format {contents['format']}, and this vrec reads up to {FORMAT}. Upgrade vrec."
            )
        card, catalogue = Card(**contents), Catalogue(**json.loads((folder / "items.json").read_bytes()))
        parts = _parts(folder / "tensors.safetensors")
        inputs = Inputs(lambda: catalogue, defaultdict(lambda: dict, parts))
        recommender = card.ranker().restore(inputs, folder)
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise DataError(f"{folder} is not a whole export ({error}). Write it with `vrec export`.") from error
    return Model(recommender, catalogue, card.protocol, device)


def _parts(file: Path) -> dict[str, partial[Tensors]]:
    stored = safetensors.torch.load_file(file)
    parts = {part: section(stored, part) for part in {key.partition("/")[0] for key in stored}}
    parts["train"]["target"] = torch.repeat_interleave(parts["train"].pop("counts"))
    return {part: partial(dict, tensors) for part, tensors in parts.items()}
