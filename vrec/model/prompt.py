"""Titles become tokens once; after that, a prompt is a matter of joining ids."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
import torch

from vrec.errors import SettingError
from vrec.model import ragged
from vrec.model.settings import SCRATCH, BackboneSource, PromptSettings
from vrec.tensors import PAD, Tensors

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TITLES_AT_ONCE = 10_000  # the tokenizer's results take kilobytes for each
_MOST_TITLES_TO_FIT = 50_000


def tokenise(titles: Sequence[str], source: BackboneSource, prompt: PromptSettings) -> Tensors:
    """The token ids of the prompt's fixed parts, and of each title as history and as target."""
    if source.backbone == SCRATCH:
        distinct = list(dict.fromkeys(titles))
        sample = distinct[:: math.ceil(len(distinct) / _MOST_TITLES_TO_FIT)]
        texts = [prompt.target.replace("{title}", title) for title in sample]
        tokenizer = _fit_tokenizer([prompt.instruction, prompt.cue, *texts], source.scratch.vocabulary)
        opening, end = list[int](), 0  # the trainer numbers special tokens first
    else:
        tokenizer, opening, end = _pretrained_tokenizer(source)
    tokenizer.encode_special_tokens = True  # a title that spells "</s>" stays text

    def encode(texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    items, targets, cut = [], [], []
    for whole in batched(titles, _TITLES_AT_ONCE, strict=False):
        chunk = _cut(whole, tokenizer, prompt.max_title_tokens)
        cut += [short != title for short, title in zip(chunk, whole, strict=True)]
        items.append(ragged.pad_sequences(encode([prompt.item.replace("{title}", title) for title in chunk])))
        as_targets = encode([prompt.target.replace("{title}", title) for title in chunk])
        targets.append(ragged.pad_sequences([[*target, end] for target in as_targets]))
    instruction, cue = encode([prompt.instruction, prompt.cue])
    return {
        "instruction": torch.tensor(opening + instruction, dtype=torch.long),
        "cue": torch.tensor(cue),
        "items": ragged.concatenate_padded(items),
        "targets": ragged.concatenate_padded(targets),
        "cut": torch.tensor(cut),
        "vocabulary_size": torch.tensor(tokenizer.get_vocab_size()),
    }


def _cut(titles: Sequence[str], tokenizer: Tokenizer, limit: int) -> list[str]:
    encodings = tokenizer.encode_batch(titles, add_special_tokens=False)
    return [
        title if len(encoding) <= limit else title[: encoding.offsets[limit - 1][1]]
        for title, encoding in zip(titles, encodings, strict=True)
    ]


def _fit_tokenizer(texts: list[str], vocabulary: int) -> Tokenizer:
    """Byte pairs that may merge across spaces, so that common phrases and whole titles become tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=["</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _pretrained_tokenizer(source: BackboneSource) -> tuple[Tokenizer, list[int], int]:
    """The tokenizer, the tokens with which it opens a text, and its end-of-sequence token."""
    from transformers import AutoTokenizer

    wrapper = AutoTokenizer.from_pretrained(source.backbone, revision=source.revision)
    if wrapper.eos_token_id is None or not wrapper.encode("title", add_special_tokens=False):
        raise SettingError(
            f"model.backbone: {source.backbone!r} has no tokenizer with an end-of-sequence token. "
            "Save the model's tokenizer in the same folder."
        )
    opening = [token for token in wrapper.encode("")[:1] if token == wrapper.bos_token_id]
    tokenizer = wrapper.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, opening, wrapper.eos_token_id


class PromptBuilder:
    """Joins the output of `tokenise` into prompts, on the host."""

    def __init__(self, tokens: Tensors) -> None:
        self.instruction, self.cue = (
            tokens[name].numpy().astype(np.int32) for name in ("instruction", "cue")
        )
        # [items + 1, longest]; the last row is empty, for PAD to index
        self.items = np.pad(tokens["items"].numpy(), ((0, 1), (0, 0)), constant_values=PAD)
        self._item_lengths = (self.items != PAD).sum(1)

    def get_history_lengths(self, histories: np.ndarray) -> np.ndarray:
        return self._item_lengths[histories].sum(1)

    def build(self, histories: np.ndarray, history_budgets: np.ndarray | None = None) -> np.ndarray:
        """Return each row's prompt, followed by PAD: the instruction, its titles, then the cue.

        With `history_budgets` [B], a row keeps only that many of its latest history tokens.
        """
        tokens = self.items[histories].reshape(len(histories), -1)
        if history_budgets is not None:
            remaining = (tokens != PAD)[:, ::-1].cumsum(1)[:, ::-1]
            tokens[remaining > history_budgets[:, None]] = PAD
        instruction, cue = (np.tile(part, (len(tokens), 1)) for part in (self.instruction, self.cue))
        return ragged.left_align(np.concatenate([instruction, tokens, cue], axis=1))
