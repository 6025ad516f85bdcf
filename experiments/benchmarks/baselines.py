"""The published procedure, written on stock transformers. At m = 0 it is the plain use of a language model.

Training makes m + 1 passes over padded prompts and targets. Search gives every beam its own copy of the
prompt, encodes each copy m + 1 times, and leaves the rest to `generate()` under a Python constraint.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from vrec.methods.vrec.settings import LossSettings
from vrec.model.losses import group_cross_entropy, monotonicity
from vrec.model.reasoner import Reasoner
from vrec.model.thought_head import rotate
from vrec.model.verifiers import Verdict
from vrec.tensors import PAD, Tensors

BEAMS = 10
_IGNORED = -100


class Baseline:
    """It uses the parameters and token ids of `model`, and none of its cache, trie or search."""

    def __init__(self, model: Reasoner) -> None:
        self.model, self.steps = model, model.settings.reasoning_steps
        self.language_model = model.backbone.with_output_layer(model.token_head.weight).eval()
        self.decoder = self.language_model.base_model

        self.titles = [
            tuple(token for token in title if token != PAD) for title in model.trie.sequences.tolist()
        ]
        self.leaves = {title: leaf for leaf, title in enumerate(self.titles)}
        self.end = self.titles[0][-1]
        self.continuations: dict[int, Any] = {}
        for title in self.titles:
            node = self.continuations
            for token in title:
                node = node.setdefault(token, {})

    def loss(self, rows: Tensors) -> Tensor:
        """L_r + βL_v + γL_m over one padded batch."""
        device = rows["target"].device
        titles = [self.titles[leaf] for leaf in self.model.trie.item_leaves[rows["target"].tolist()].tolist()]
        targets = [torch.tensor(title, device=device) for title in titles]
        slots = torch.full((self.steps + (self.model.placeholder is not None),), self.end, device=device)
        texts = [
            torch.cat([prompt, slots, target])
            for prompt, target in zip(self._prompts(rows["history"]), targets, strict=True)
        ]
        embeddings, mask, positions = self._padded(texts)
        labels = pad_sequence(targets, batch_first=True, padding_value=_IGNORED, padding_side="left")
        lines = torch.arange(len(texts), device=device)
        slot = mask.shape[1] - (labels != _IGNORED).sum(1) - len(slots)

        verdicts = []
        for _ in range(self.steps):
            output = self.language_model(
                inputs_embeds=embeddings,
                attention_mask=mask,
                position_ids=positions,
                output_hidden_states=True,
                use_cache=False,
            )
            earlier = mask & (torch.arange(mask.shape[1], device=device) < slot[:, None])
            verdicts.append(self._verified_thought(output.hidden_states[-1], earlier, positions, slot - 1))
            embeddings, slot = embeddings.index_put((lines, slot), verdicts[-1].adjusted), slot + 1
        if self.model.placeholder is not None:
            embeddings = embeddings.index_put((lines, slot), self.model.placeholder.weight)

        # The released code computes every position's logits. Without thoughts, this is transformers' best.
        logits = self.language_model(
            inputs_embeds=embeddings,
            attention_mask=mask,
            position_ids=positions,
            use_cache=False,
            logits_to_keep=0 if self.steps else labels.shape[1] + 1,
        ).logits[:, -labels.shape[1] - 1 : -1]
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=_IGNORED)
        if not verdicts:
            return loss
        verdict, weights = Verdict.stack(verdicts), LossSettings()
        verifier_loss = group_cross_entropy(verdict, rows["groups"]).mean()
        return loss + weights.beta * verifier_loss + weights.gamma * monotonicity(verdict).mean()

    @torch.inference_mode()
    def search(self, histories: Tensor, length_penalty: float, *, scored: bool = False) -> tuple[Tensor, Any]:
        """Each user's titles [B, BEAMS] as leaves of our trie. Scores cost memory, so they are optional."""
        embeddings, mask, positions = (
            tensor.repeat_interleave(BEAMS, 0) for tensor in self._padded(self._prompts(histories))
        )
        for step in range(self.steps + (self.model.placeholder is not None)):
            if step < self.steps:
                states = self.decoder(
                    inputs_embeds=embeddings, attention_mask=mask, position_ids=positions, use_cache=False
                ).last_hidden_state
                last = torch.full_like(positions[:, 0], mask.shape[1] - 1)
                addition = self._verified_thought(states, mask, positions, last).adjusted
            else:
                addition = self.model.placeholder.weight.expand(len(mask), -1)
            embeddings = torch.cat([embeddings, addition[:, None]], 1)
            mask, positions = (
                F.pad(mask, (0, 1), value=True),
                torch.cat([positions, positions[:, -1:] + 1], 1),
            )

        output = self.language_model.generate(
            inputs_embeds=embeddings[::BEAMS],  # generate() copies them for each beam again
            attention_mask=mask[::BEAMS].long(),
            prefix_allowed_tokens_fn=self._allowed,
            generation_config=GenerationConfig(
                num_beams=BEAMS,
                num_return_sequences=BEAMS,
                length_penalty=length_penalty,
                max_new_tokens=self.model.trie.sequences.shape[1],
                eos_token_id=self.end,
                pad_token_id=self.end,
                return_dict_in_generate=True,
                output_scores=scored,
            ),
        )
        titles = [tuple(tokens[: tokens.index(self.end) + 1]) for tokens in output.sequences.tolist()]
        leaves = torch.tensor([self.leaves.get(title, PAD) for title in titles])
        return leaves.view(-1, BEAMS), output.sequences_scores.view(-1, BEAMS).cpu() if scored else None

    def _allowed(self, _: int, generated: Tensor) -> list[int]:
        node = self.continuations
        for token in generated.tolist():
            node = node.get(token, {})
        return list(node) or [self.end]

    def _prompts(self, histories: Tensor) -> list[Tensor]:
        prompts = self.model.prompts.build(histories.cpu().numpy())
        tokens = torch.as_tensor(prompts[prompts != PAD], dtype=torch.long, device=histories.device)
        return list(tokens.split((prompts != PAD).sum(1).tolist()))

    def _padded(self, texts: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Embeddings, mask and positions, padded on the left."""
        tokens = pad_sequence(texts, batch_first=True, padding_value=PAD, padding_side="left")
        mask = tokens != PAD
        return (
            self.decoder.get_input_embeddings()(tokens.clamp(min=0)),
            mask,
            (mask.cumsum(1) - 1).clamp(min=0),
        )

    def _verified_thought(self, states: Tensor, mask: Tensor, positions: Tensor, last: Tensor) -> Verdict:
        head, lines = self.model.thought_head, torch.arange(len(states), device=states.device)
        query = rotate(head.query(states[lines, last]), positions[lines, last])
        keys = rotate(head.key(states).flatten(0, 1), positions.flatten()).view_as(states)
        scores = (keys @ query[..., None])[..., 0] / math.sqrt(states.shape[-1])
        weights = scores.masked_fill(~mask, -torch.inf).softmax(1)
        return self.model.verifiers((weights[:, None] @ head.value(states))[:, 0])
