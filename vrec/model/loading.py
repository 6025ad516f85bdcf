"""Finding, checking and loading a Hugging Face language model.

transformers takes seconds to import, so only the functions that build something import it.
"""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import torch

from vrec.errors import SettingError
from vrec.model.settings import SCRATCH, Architecture, BackboneSource

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")
_MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model")


def load_language_model(
    source: BackboneSource, vocabulary_size: int = 1, *, pretrained_weights: bool = True
) -> PreTrainedModel:
    """Return the pretrained model in fp32, or a new one, with at least `vocabulary_size` tokens.

    Without `pretrained_weights`, a pretrained model is uninitialised, and the caller sets every weight.
    """
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.initialization import no_init_weights

    if source.backbone == SCRATCH:
        size = source.scratch
        config = AutoConfig.for_model(
            size.architecture,
            vocab_size=vocabulary_size,
            hidden_size=size.width,
            intermediate_size=2 * size.width,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            num_key_value_heads=size.heads,
            head_dim=size.width // size.heads,
            max_position_embeddings=2048 if size.architecture == "gpt2" else 2**17,  # GPT-2 learns each one
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=None,
        )
    elif Path(source.backbone).is_absolute() and not Path(source.backbone).is_dir():
        raise SettingError(
            f"model.backbone: {source.backbone} is not on this machine. A local backbone must be in a folder "
            "that every machine shares."
        )
    else:
        config = AutoConfig.from_pretrained(source.backbone, revision=source.revision)
    config.update({name: 0.0 for name in _DROPOUTS if hasattr(config, name)})
    if source.backbone == SCRATCH:
        return AutoModelForCausalLM.from_config(config)
    if not pretrained_weights:
        config.vocab_size = max(config.vocab_size, vocabulary_size)
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        model.tie_weights()
        return model
    model = AutoModelForCausalLM.from_pretrained(
        source.backbone,
        revision=source.revision,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        use_kernels=False,  # otherwise it may fetch compiled code from the Hub, and run it
    )
    if vocabulary_size > config.vocab_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    return model


def embedding_count(source: BackboneSource) -> int:
    """How many tokens it comes with, the spare ones that its tokenizer never gives included."""
    from transformers import AutoConfig

    if source.backbone == SCRATCH:
        return 0
    return AutoConfig.from_pretrained(source.backbone, revision=source.revision).vocab_size


def pinned(source: BackboneSource) -> BackboneSource:
    """Check that the backbone exists and is supported, and name its exact contents."""
    if source.backbone == SCRATCH:
        return source
    folder = Path(source.backbone).expanduser().resolve()
    if folder.is_dir():
        return source.model_copy(update={"backbone": str(folder), "revision": _folder_digest(folder)})

    from huggingface_hub import hf_hub_download

    try:
        config_file = Path(hf_hub_download(source.backbone, "config.json", revision=source.revision))
    except (OSError, ValueError) as error:
        raise SettingError(
            f"model.backbone: {source.backbone!r} is not a folder, and not a Hugging Face model that can be "
            f"reached ({type(error).__name__}). Check the name and model.revision, or use {SCRATCH!r}."
        ) from error
    require_support(_read_config(config_file), source.backbone)
    # The download cache keeps each commit in a folder of that name.
    return source.model_copy(update={"revision": config_file.parent.name})


def _folder_digest(folder: Path) -> str:
    require_support(_read_config(folder / "config.json"), str(folder))
    if not any(folder.glob("*.safetensors")):
        raise SettingError(
            f"model.backbone: {folder} has no .safetensors file. Save it with save_pretrained."
        )
    digest = hashlib.sha256()
    for file in sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern)):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise SettingError(f"model.backbone: cannot read {file} ({error}). Name a saved model.") from error


def require_support(config: dict[str, Any], name: str) -> None:
    architecture, supported = config.get("model_type"), get_args(Architecture)
    if architecture not in supported:
        raise SettingError(
            f"model.backbone: {name!r} has the unsupported architecture {architecture!r}. "
            f"Choose a model of one of these: {', '.join(supported)}."
        )
    if config.get("use_sliding_window"):
        raise SettingError(
            f"model.backbone: {name!r} uses sliding-window attention, which is unsupported. "
            "Choose a model with full attention."
        )
