"""The method written plainly: a row at a time, stock attention, and the whole sequence at every step."""

import copy
import math

import torch

from vrec.tensors import PAD


class PlainModel:
    """Has its own copy of a Reasoner's weights, under the same names."""

    def __init__(self, reasoner):
        self.model = copy.deepcopy(reasoner)
        self.decoder = self.model.backbone.decoder
        self.decoder.set_attn_implementation("eager")
        trie = self.model.trie
        self.titles = [without_padding(trie.sequences[leaf]) for leaf in trie.item_leaves]

    def reason(self, history):
        """The input embeddings that precede the title, and the thoughts before adjustment."""
        prompts = self.model.prompts
        items = [token for item in without_padding(history) for token in without_padding(prompts.items[item])]
        embeddings = self.embed(prompts.instruction.tolist() + items + prompts.cue.tolist())
        thoughts = []
        for _ in range(self.model.settings.reasoning_steps):
            thoughts.append(self.think(self.encode(embeddings)))
            adjusted = self.model.verifiers(thoughts[-1]).adjusted if self.model.verifiers else thoughts[-1]
            embeddings = torch.cat([embeddings, adjusted[None]])
        if self.model.placeholder is not None:
            embeddings = torch.cat([embeddings, self.model.placeholder.weight])
        return embeddings, thoughts

    def think(self, states):
        head, (length, width) = self.model.thought_head, states.shape
        turns = torch.arange(length)[:, None] / 1000 ** (torch.arange(0, width, 2) / width)
        rotation = torch.polar(torch.ones_like(turns), turns)
        queries, keys = (
            torch.complex(*layer(states).chunk(2, 1)) * rotation for layer in (head.query, head.key)
        )
        return ((keys * queries[-1].conj()).real.sum(1) / math.sqrt(width)).softmax(0) @ head.value(states)

    def steps(self, embeddings, item):
        """For each token of the item's title: the token, those allowed there, and all log-probabilities."""
        title = self.titles[item]
        states = self.encode(torch.cat([embeddings, self.embed(title)]))[len(embeddings) - 1 : -1]
        for place, logits in enumerate(states @ self.model.token_head.weight.T):
            allowed = sorted({other[place] for other in self.titles if other[:place] == title[:place]})
            normalised = logits[allowed] if self.model.settings.softmax == "catalogue" else logits
            yield title[place], allowed, logits - normalised.logsumexp(0)

    def log_prob(self, embeddings, item):
        return sum(log_probs[token] for token, _, log_probs in self.steps(embeddings, item))

    def generates(self, embeddings, item):
        steps = self.steps(embeddings, item)
        return all(allowed[log_probs[allowed].argmax()] == token for token, allowed, log_probs in steps)

    def embed(self, tokens):
        return self.decoder.get_input_embeddings()(torch.tensor(tokens))

    def encode(self, embeddings):
        return self.decoder(inputs_embeds=embeddings[None], use_cache=False).last_hidden_state[0]


def without_padding(values):
    return [value for value in values.tolist() if value != PAD]
