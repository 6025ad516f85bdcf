"""Reason, verify, recommend: the prompt is encoded once and each thought is one cached position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from vrec.model.backbone import Backbone
from vrec.model.collator import Collator
from vrec.model.initialization import initialize_like_backbone
from vrec.model.kv_cache import KeyValueCache
from vrec.model.loading import load_language_model
from vrec.model.lora import add_adapters
from vrec.model.prefill import build_prompt_mask, run_prefill
from vrec.model.prompt import PromptBuilder
from vrec.model.segments import segment_max, segment_sum
from vrec.model.settings import MixtureSettings, ModelSettings
from vrec.model.thought_head import ThoughtContext, ThoughtHead
from vrec.model.token_head import TokenHead
from vrec.model.trie import Trie
from vrec.model.verifiers import MixtureOfVerifiers, Verdict
from vrec.tensors import Tensors, lines_of, section

_COPIES_PER_PROMPT_COST = 8

type Perturbation = Callable[[int, Tensor], Tensor]
"""From a step's index and its thoughts [B, d], what the model reads in their place."""


@dataclass(frozen=True)
class Reasoning:
    """Everything that precedes the title."""

    tensors: Tensors  # the collated batch, on the device
    cache: KeyValueCache
    lead: Tensor | None  # [B, few, d], the latent inputs that share one pass with the title's tokens
    thoughts: Tensor  # r [B, m, d], before adjustment
    verdict: Verdict | None = None

    @property
    def adjusted(self) -> Tensor:
        return self.thoughts if self.verdict is None else self.verdict.adjusted


@dataclass(frozen=True)
class TitleScores:
    """How well each row predicts each of its K titles."""

    log_probs: Tensor  # [B, K]
    is_greedy: Tensor  # [B, K], whether greedy decoding generates it (Eq. 2); needs `checks_greedy`


class Reasoner(nn.Module):
    """The reasoning recommender; with `classes`, one count per aspect, it has verifiers too.

    `collator` prepares a batch on the host. `reason` and `score_titles` then run on its tensors, with no
    data-dependent shape and no read by the host.
    """

    def __init__(
        self,
        settings: ModelSettings,
        tokens: Tensors,
        classes: Sequence[int] = (),
        mixture: MixtureSettings | None = None,
        *,
        pretrained_weights: bool = True,
    ) -> None:
        super().__init__()
        language_model = load_language_model(
            settings.source, int(tokens["vocabulary_size"]), pretrained_weights=pretrained_weights
        )
        if settings.lora.rank:
            add_adapters(language_model, settings.lora)
        whole_vocabulary = settings.softmax == "vocabulary"
        self.settings = settings
        self.prompts = PromptBuilder(tokens)
        self.trie = Trie.build(tokens["targets"], skip_forced=not whole_vocabulary)
        self.backbone = Backbone(language_model, settings.dropout)
        output_weight = cast(nn.Parameter, language_model.get_output_embeddings().weight)
        self.token_head = TokenHead(output_weight, whole_vocabulary=whole_vocabulary)

        width, reasons = self.backbone.width, settings.reasoning_steps > 0
        self.thought_head = initialize_like_backbone(ThoughtHead(width)) if reasons else None
        has_placeholder = reasons and settings.placeholder
        self.placeholder = initialize_like_backbone(nn.Embedding(1, width)) if has_placeholder else None
        self.verifiers = MixtureOfVerifiers(width, classes, mixture or MixtureSettings()) if classes else None

    @property
    def collator(self) -> Collator:
        return Collator(self.settings, self.prompts, self.trie, self.backbone)

    def prepare(self, histories: Tensor, items: Tensor | None = None, **options: Any) -> Tensors:
        """Collate a batch with the `options` of `Collator.collate`, and copy it to the model's device."""
        host_items = None if items is None else items.cpu().numpy()
        return self.collator.collate(histories.cpu().numpy(), host_items, **options).to(self.backbone.device)

    def get_history_lengths(self, histories: Tensor) -> Tensor:
        return torch.from_numpy(self.prompts.get_history_lengths(histories.cpu().numpy()))

    def get_title_lengths(self, items: Tensor) -> Tensor:
        return torch.from_numpy(self.trie.get_title_lengths(items.cpu().numpy()))

    def estimate_inference_bytes(self, histories: Tensor, title_count: int, copies: int = 1) -> Tensor:
        """Return each row's memory [B], if each of its `copies` scores or searches `title_count` titles."""
        own_tokens = self.settings.reasoning_steps + math.ceil(title_count * self.trie.lengths.mean())
        prompt_lengths = self.get_history_lengths(histories) + self.collator.fixed_length
        # Copies share their prompt, but each gathers its keys and has a thought-head score for its tokens.
        prompt_tokens = prompt_lengths * (1 + copies // _COPIES_PER_PROMPT_COST)
        return self.backbone.estimate_inference_bytes(prompt_tokens + copies * own_tokens)

    def reason(self, tensors: Tensors, perturb: Perturbation | None = None) -> Reasoning:
        """Think for m steps about the batch `tensors`, verifying each step (Eq. 1 and 4)."""
        prompt_states, cache = run_prefill(tensors, self.backbone)
        last_tokens, prompt_positions = tensors["last_prompt_tokens"], tensors["prompt/positions"]
        # Equal rows share their last token, and only index_select sums their gradients in a repeatable order.
        states, positions = prompt_states.index_select(0, last_tokens), prompt_positions[last_tokens]
        if self.thought_head is None:
            return Reasoning(tensors, cache, lead=None, thoughts=states[:, None][:, :0])

        context = ThoughtContext(prompt_states, build_prompt_mask(tensors))
        thoughts, verdicts = [], []
        for step in range(1, self.settings.reasoning_steps + 1):
            thought, context = self.thought_head(states, positions, context, prompt_positions)
            thoughts.append(thought)
            if self.verifiers is not None:
                verdicts.append(self.verifiers(thought))
                thought = verdicts[-1].adjusted
            if perturb is not None:
                thought = perturb(step - 1, thought)
            if step < self.settings.reasoning_steps:
                indices = section(tensors, f"thought_{step}")
                states, positions = self.backbone(thought, indices, cache), indices["positions"]
        verdict = Verdict.stack(verdicts) if verdicts else None
        return Reasoning(
            tensors, cache, self._build_lead(thought[:, None]), torch.stack(thoughts, 1), verdict
        )

    def inject_thoughts(self, tensors: Tensors, thoughts: Tensor) -> Reasoning:
        """Follow each prompt with `thoughts` [B, m, d]. The batch was collated with `injects_thoughts`."""
        states, cache = run_prefill(tensors, self.backbone)
        return Reasoning(tensors, cache, self._build_lead(thoughts.to(states.dtype)), thoughts)

    def compute_choice_states(self, reasoning: Reasoning) -> Tensor:
        """Run the `titles` pass, and return the state [choices, d] that precedes each choice of a token."""
        tensors = reasoning.tensors
        embeddings = self.backbone.embed(tensors["title_tokens"])
        if reasoning.lead is not None:
            latent_indices = tensors["latent_indices"]
            latents = lines_of(reasoning.lead.flatten(0, 1), (latent_indices - 1).clamp(min=0))
            embeddings = torch.where(latent_indices[:, None] > 0, latents, embeddings)
        states = self.backbone(embeddings, section(tensors, "titles"), reasoning.cache)
        return states.index_select(0, tensors["choice_states"])

    def score_titles(self, reasoning: Reasoning) -> TitleScores:
        """Score the batch's titles in one teacher-forced pass, at their choices only."""
        tensors, states = reasoning.tensors, self.compute_choice_states(reasoning)
        log_probs = self.token_head(states, tensors)
        chosen = log_probs.index_select(0, tensors["chosen_candidates"])
        best = segment_max(log_probs.detach(), tensors["candidates/segments"], len(states) + 1)[1:]

        def sum_by_title(values: Tensor) -> Tensor:
            lengths = tensors["title_lengths"]
            return segment_sum(values, tensors["choice_titles"], lengths.numel() + 1)[1:].view(lengths.shape)

        return TitleScores(sum_by_title(chosen), is_greedy=sum_by_title(best - chosen.detach()) == 0)

    def _build_lead(self, thoughts: Tensor) -> Tensor:
        if self.placeholder is None:
            return thoughts
        first = torch.zeros(len(thoughts), 1, dtype=torch.long, device=thoughts.device)
        return torch.cat([thoughts, self.placeholder(first)], dim=1)
