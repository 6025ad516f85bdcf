"""Settings of the model, its prompt, its verifiers and its search."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from vrec.settings import Settings

SCRATCH = "scratch"
Architecture = Literal["gpt2", "llama", "qwen2", "qwen3"]


def _with_title(template: str) -> str:
    if template.count("{title}") != 1:
        raise ValueError("write {title} exactly once")
    return template


class PromptSettings(Settings):
    instruction: str = (
        "Below is a task and its input. Write a response that completes the task.\n\n"
        "### Instruction:\nFrom the items that a user chose, name the item that they will choose next.\n\n"
        "### Input:\nThe user chose, oldest first:"
    )
    """Opens every prompt."""
    item: Annotated[str, AfterValidator(_with_title)] = ' "{title}",'
    """Written once for each history item, oldest first."""
    cue: str = Field("\n\n### Response:\n", min_length=1)
    """Closes the prompt; the thoughts follow it."""
    target: Annotated[str, AfterValidator(_with_title)] = '"{title}"\n'
    """What the model generates, before the end-of-sequence token."""
    max_title_tokens: int = Field(64, ge=1)
    """Longer titles are cut. Items whose titles then match stay separate items."""


class ScratchSettings(Settings):
    architecture: Architecture = "llama"
    """The architecture of a `scratch` backbone."""
    width: int = Field(128, ge=2)
    """Its hidden width."""
    layers: int = Field(2, ge=1)
    """Its depth."""
    heads: int = Field(2, ge=1)
    """Its attention heads."""
    vocabulary: int = Field(16384, ge=257)
    """The most tokens in its byte-pair tokenizer, which is fitted on the catalogue's titles."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of 2 × heads ({self.heads})")
        return self


class BackboneSource(Settings):
    backbone: str = Field(SCRATCH, min_length=1)
    """A Hugging Face model name, a local model folder, or `scratch` for a small new model."""
    revision: str | None = None
    """A branch, tag or commit. A run records the commit, or the digest of a local folder."""
    scratch: ScratchSettings = ScratchSettings()


class LoraSettings(Settings):
    rank: int = Field(0, ge=0, le=1024)
    """Above 0, freeze the backbone and train LoRA adapters of this rank on its linear layers."""
    scale: float = Field(2.0, gt=0)
    """What an adapter's output is multiplied by: LoRA's α over its rank."""


class BackboneSettings(BackboneSource):
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on token embeddings. The backbone's own dropout settings are switched off."""
    lora: LoraSettings = LoraSettings()

    @model_validator(mode="after")
    def _something_to_adapt(self) -> Self:
        if self.lora.rank and self.backbone == SCRATCH:
            raise ValueError(
                "lora.rank would freeze a scratch backbone untrained. Set it to 0, or name a backbone"
            )
        return self

    @property
    def source(self) -> BackboneSource:
        return BackboneSource(backbone=self.backbone, revision=self.revision, scratch=self.scratch)


class ModelSettings(BackboneSettings):
    reasoning_steps: int = Field(4, ge=0, le=64)
    """m, the number of latent thoughts before the title."""
    softmax: Literal["vocabulary", "catalogue"] = "catalogue"
    """Normalise each token over the whole vocabulary (the paper) or over those that continue a title."""
    placeholder: bool = False
    """Predict the title from a learned embedding after the last thought, as released."""
    max_train_tokens: int | None = Field(None, ge=1)
    """In training, drop a row's oldest history tokens to fit this length."""
    prompt: PromptSettings = PromptSettings()


class MixtureSettings(Settings):
    depth: int = Field(0, ge=0, le=32)
    """Hidden layers of `width` units in each verifier; 0 is the paper's linear verifier."""
    width: int = Field(256, ge=1)
    """Units in each hidden layer."""
    router: bool = True
    """Weigh the verifiers for each thought (Eq. 6); otherwise the weights are uniform."""
    scale_input: bool = True
    """Verifier i reads w_i·r (Eq. 6); otherwise it reads r, as released."""
    adjustment: Literal["confidence", "released"] = "confidence"
    """Pull hardest when a verifier is certain (Eq. 10) or, as released, when it is uncertain."""
    match_norms: bool = False
    """Scale each prototype to the thought's length; otherwise the pull mostly shortens the thought."""


class DecodingSettings(Settings):
    beams: int = Field(10, ge=1)
    """Live beams per user; at least the largest of `evaluation.cutoffs`."""
    length_penalty: float = Field(0.0, ge=0)
    """A title scores log p / length^penalty. Must be 0 with the catalogue softmax."""
    item_score: Literal["share", "title"] = "share"
    """Items that share a title split its probability by training popularity, or each take all of it."""
