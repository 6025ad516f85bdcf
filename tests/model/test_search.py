"""The trie and the beam search, on random catalogues and through the real model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import tiny
from tests.reference import PlainModel
from tests.tiny import HISTORIES
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.model import ragged
from vrec.model.beam_search import beam_search
from vrec.model.settings import DecodingSettings
from vrec.model.trie import Trie
from vrec.tensors import PAD

END = 4
ITEMS = len(tiny.TITLES)
catalogues = st.lists(
    st.lists(st.integers(0, END - 1), max_size=5).map(lambda title: [*title, END]), min_size=1, max_size=25
)


class BigramBeams:
    """Each user has a table of log p(token | the token before)."""

    def __init__(self, tables, trie):
        self.tables, self.trie = tables.numpy(), trie
        self.users, self.last = np.arange(len(tables)), np.full(len(tables), END)

    def __len__(self):
        return len(self.users)

    def compute_log_probs(self, beams, tokens):
        return self.tables[self.users[beams], self.last[beams], tokens]

    def advance(self, users, nodes):
        self.users, self.last = users, self.trie.tokens[nodes]


def search(titles, seed, k, width, penalty):
    generator = torch.Generator().manual_seed(seed)
    tables = (3 * torch.randn(3, END + 1, END + 1, generator=generator)).log_softmax(-1)
    trie = Trie.build(ragged.pad_sequences(titles), skip_forced=False)
    offsets = -torch.rand(len(trie.lengths), generator=generator)
    sequences = [sequence[sequence != PAD].tolist() for sequence in trie.sequences]
    exact = (
        torch.stack([tables[:, [END, *s[:-1]], s].sum(1) / len(s) ** penalty for s in sequences], 1) + offsets
    )
    results = beam_search(
        BigramBeams(tables, trie),
        trie,
        k=k,
        width=width,
        length_penalty=penalty,
        leaf_offsets=offsets.numpy(),
    )
    return exact, *map(torch.from_numpy, results)


@given(catalogues, st.integers(0, 99), st.integers(1, 30), st.sampled_from([0, 0.5, 1]))
def test_any_beam_returns_k_distinct_titles_with_their_true_scores(titles, seed, k, penalty):
    exact, leaves, scores = search(titles, seed, k, k, penalty)
    assert [len(set(row)) for row in leaves.tolist()] == [min(k, exact.shape[1])] * 3
    assert_close(scores, exact.gather(1, leaves))


@given(catalogues, st.integers(0, 99), st.integers(1, 6), st.sampled_from([0, 0.5, 1]))
def test_stopping_early_never_loses_one_of_the_best(titles, seed, k, penalty):
    exact, _, scores = search(titles, seed, k, max(k, len(titles)), penalty)
    assert_close(scores, exact.topk(scores.shape[1]).values)


@given(catalogues, st.booleans())
def test_each_items_path_spells_its_title(titles, skip_forced):
    trie = Trie.build(ragged.pad_sequences(titles), skip_forced=skip_forced)
    for title, leaf in zip(titles, trie.item_leaves, strict=True):
        assert trie.get_edge_tokens(trie.paths[leaf][trie.paths[leaf] != PAD])[0].tolist() == title
    assert not skip_forced or not (trie.child_counts[1:] == 1).any()


def recommender(model, **decoding):
    return TitleRecommender(tiny.inputs(), model, DecodingSettings(**decoding))


@pytest.mark.parametrize(
    ("case", "penalty"),
    [
        ({"scratch": {"architecture": "qwen2"}}, 0),
        ({"scratch": {"architecture": "gpt2"}, "placeholder": True}, 1),
        ({"softmax": "catalogue"}, 0),
        ({"softmax": "catalogue", "reasoning_steps": 0}, 0),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_beam_as_wide_as_the_catalogue_equals_exhaustive_scoring(case, penalty):
    model = tiny.reasoner(**case)
    plain = PlainModel(model)
    # "Blue" is items 0 and 3, with 1 and 0 training rows; "Greatest Hits" is 9 and 10, with none.
    shares = torch.ones(ITEMS).index_put(
        (torch.tensor([0, 3, 9, 10]),), torch.tensor([2 / 3, 1 / 3, 1 / 2, 1 / 2])
    )
    ranking = recommender(model, beams=ITEMS, length_penalty=penalty).rank(HISTORIES, ITEMS)
    for history, items, scores in zip(HISTORIES, ranking.items, ranking.scores, strict=True):
        prefix, _ = plain.reason(history)
        exact = [plain.log_prob(prefix, item) / len(plain.titles[item]) ** penalty for item in range(ITEMS)]
        exact = torch.stack(exact) + shares.log()
        assert items.tolist() == exact.argsort(descending=True, stable=True).tolist()
        assert_close(scores, exact[items], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
def test_a_ranking_is_independent_of_its_batch_and_its_padding(saved_backbone, softmax):
    ranker = recommender(tiny.reasoner(backbone=saved_backbone, softmax=softmax), beams=3)
    together = ranker.rank(torch.nn.functional.pad(HISTORIES, (5, 0), value=PAD), 3)
    for history, items, scores in zip(HISTORIES, together.items, together.scores, strict=True):
        alone = ranker.rank(history[history != PAD][None], 3)
        assert alone.items[0].tolist() == items.tolist()
        assert_close(alone.scores[0], scores, rtol=1e-4, atol=1e-4)


def test_a_ranking_ignores_the_backbones_generation_config(saved_backbone, tmp_path):
    sampling = tiny.save_backbone(tmp_path, do_sample=True, top_k=2, temperature=5.0, repetition_penalty=3.0)
    plain, sampled = (
        recommender(tiny.reasoner(backbone=name)).rank(HISTORIES, 10) for name in (saved_backbone, sampling)
    )
    assert torch.equal(plain.items, sampled.items)
    assert torch.equal(plain.scores, sampled.scores)


def test_the_prompt_is_encoded_once_whatever_the_number_of_beams():
    model, seen = tiny.reasoner(), []
    model.backbone.register_forward_hook(lambda module, arguments, states: seen.append(len(states)))
    recommender(model, beams=10).rank(HISTORIES, 10)
    assert seen[:4] == [tiny.distinct_prompt_tokens(model, HISTORIES), 5, 5, 5]
    assert max(seen[4:]) <= 10 * 5


def test_titles_that_are_cut_alike_stay_separate_items():
    model = tiny.reasoner(prompt={"max_title_tokens": 1})
    assert len(model.trie.lengths) < len(set(tiny.TITLES))
    assert (
        recommender(model, beams=ITEMS).rank(HISTORIES, ITEMS).items.sort().values.tolist()
        == [list(range(ITEMS))] * 5
    )


def test_a_title_that_spells_the_end_token_stays_text(saved_backbone):
    for model in (tiny.reasoner(), tiny.reasoner(backbone=saved_backbone)):
        title = PlainModel(model).titles[tiny.TITLES.index("Red </s> Sky")]
        assert title.count(title[-1]) == 1
