"""A backbone's parameter counts, from its configuration alone. Importing transformers would take seconds."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vrec.model.settings import SCRATCH, BackboneSource


@dataclass(frozen=True)
class BackboneSize:
    """Biases and normalization weights are omitted, so the counts are slightly low."""

    layer_count: int
    matrix_shapes: tuple[tuple[int, int], ...]  # (inputs, outputs) of each linear map in one layer
    width: int
    vocabulary_size: int
    is_embedding_tied: bool

    @property
    def decoder_parameter_count(self) -> int:
        """Without embeddings."""
        return self.layer_count * sum(inputs * outputs for inputs, outputs in self.matrix_shapes)

    @property
    def embedding_parameter_count(self) -> int:
        """Of the input embedding alone."""
        return self.vocabulary_size * self.width

    @property
    def parameter_count(self) -> int:
        embedding_count = 1 if self.is_embedding_tied else 2
        return self.decoder_parameter_count + embedding_count * self.embedding_parameter_count

    @property
    def layer_features(self) -> int:
        """The inputs and outputs of all linear maps in one layer."""
        return sum(inputs + outputs for inputs, outputs in self.matrix_shapes)

    def count_lora_parameters(self, rank: int) -> int:
        return self.layer_count * self.layer_features * rank


@cache
def read_backbone_size(backbone: str, revision: str | None) -> BackboneSize:
    """Return the size of a pretrained backbone, whose `config.json` is local or in the download cache."""
    path = Path(backbone, "config.json")
    if not path.is_file():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(backbone, "config.json", revision=revision))
    return parse_backbone_config(json.loads(path.read_bytes()))


def get_backbone_size(source: BackboneSource) -> BackboneSize:
    """Return the size of a pinned `source`. A scratch vocabulary depends on the data, and counts as empty."""
    if source.backbone != SCRATCH:
        return read_backbone_size(source.backbone, source.revision)
    width, layer_count = source.scratch.width, source.scratch.layers
    if source.scratch.architecture == "gpt2":
        config = {"n_embd": width, "n_layer": layer_count}
    else:
        config = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layer_count}
        config |= {"num_attention_heads": source.scratch.heads}
    return parse_backbone_config(config | {"model_type": source.scratch.architecture, "vocab_size": 0})


def parse_backbone_config(config: dict[str, Any]) -> BackboneSize:
    """Raises `KeyError` if `config` leaves a size to the defaults of transformers."""
    is_gpt2 = config["model_type"] == "gpt2"
    if is_gpt2:
        width, layer_count = config["n_embd"], config["n_layer"]
        inner_width = config.get("n_inner") or 4 * width
        shapes = [(width, 3 * width), (width, width), (width, inner_width), (inner_width, width)]
    else:
        width, layer_count = config["hidden_size"], config["num_hidden_layers"]
        inner_width, head_count = config["intermediate_size"], config["num_attention_heads"]
        head_width = config.get("head_dim") or width // head_count
        query_width = head_count * head_width
        key_width = (config.get("num_key_value_heads") or head_count) * head_width
        shapes = [(width, query_width), (width, key_width), (width, key_width), (query_width, width)]
        shapes += [(width, inner_width), (width, inner_width), (inner_width, width)]
    is_tied = config.get("tie_word_embeddings", is_gpt2)
    return BackboneSize(layer_count, tuple(shapes), width, config["vocab_size"], is_tied)
