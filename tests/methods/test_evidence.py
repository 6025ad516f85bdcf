"""The learned ranker, and VRec as its reranker."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from vrec.data.catalogue import Catalogue
from vrec.methods.common.statistics import Summarise
from vrec.methods.evidence import Evidence
from vrec.methods.evidence.ranker import reordered
from vrec.methods.evidence.shortlist import Shortlister
from vrec.methods.fusion import Fusion
from vrec.methods.interface import Facts
from vrec.tensors import PAD, section, take

ITEMS = len(tiny.CATALOGUE)


def random_rows(count, seed, items=ITEMS):
    random = torch.Generator().manual_seed(seed)
    history = torch.randint(items, (count, 3), generator=random)
    history[::3, :2] = PAD
    return {"history": history, "target": torch.randint(items, (count,), generator=random)}


def described(train, valid=tiny.ROWS, **shortlist):
    outputs = {"train": train, "valid": valid}
    for stage in Evidence(shortlist=shortlist).stages(Facts(False), seed=0)[:-1]:
        outputs[stage.name] = stage.fit(tiny.inputs(**outputs)).tensors
    return outputs


def shortlister(catalogue, rows, size):
    return Shortlister(catalogue, Summarise(name="").fit(tiny.inputs(catalogue, train=rows)).tensors, size)


def test_a_training_row_is_described_from_earlier_periods_only():
    train = random_rows(80, 0)
    other = train | {"target": torch.cat([train["target"][:60], (train["target"][60:] + 1) % ITEMS])}
    before, after = (section(described(rows)["features"], "train")["features"] for rows in (train, other))
    # The periods are rows 40 to 49, 50 to 59, 60 to 69 and 70 to 79.
    assert len(before) == 40
    assert torch.equal(before[:30], after[:30])
    assert not torch.equal(before[30:], after[30:])


def test_neither_the_order_nor_the_spelling_of_ids_is_a_feature():
    rows, order = random_rows(200, 0), torch.randperm(ITEMS, generator=torch.Generator().manual_seed(0))
    number = torch.cat([order.argsort(), torch.tensor([PAD])])
    other = Catalogue([f"x{n}" for n in range(ITEMS)], [tiny.TITLES[n] for n in order], [None] * ITEMS)
    first = shortlister(tiny.CATALOGUE, rows, ITEMS)(tiny.HISTORIES)
    second = shortlister(other, {name: number[rows[name]] for name in rows}, ITEMS)(number[tiny.HISTORIES])
    assert torch.equal(number[first.items], second.items)
    torch.testing.assert_close(first.features, second.features, atol=1e-4, rtol=1e-4)


def test_padding_and_companions_change_no_feature():
    shortlist = shortlister(tiny.CATALOGUE, random_rows(200, 0), 5)
    together = shortlist(tiny.HISTORIES).features
    for features, history in zip(together, tiny.HISTORIES, strict=True):
        torch.testing.assert_close(shortlist(history[history != PAD][None]).features[0], features)


def test_an_item_that_training_never_saw_is_shortlisted_by_its_title():
    titles = [*(f"Album {n}" for n in range(20)), "Goldberg Variations", "Other", "Goldberg Variations, live"]
    catalogue = Catalogue([str(n) for n in range(23)], titles, [None] * 23)
    found = shortlister(catalogue, random_rows(200, 0, items=20), 3)(torch.tensor([[20]]))
    assert 22 in found.items[0]
    assert 21 not in found.items[0]
    assert found.features.isfinite().all()


@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_a_few_training_rows_and_no_hits_still_give_a_ranking(count):
    outputs = described(random_rows(count, 0), take(tiny.ROWS, slice(1)), size=1)
    stage, inputs = Evidence(shortlist={"size": 1}).ranking(0), tiny.inputs(**outputs)
    assert stage.objective(inputs)(stage.rows(inputs, "train"))["recommendation"].isfinite().all()
    ranking = stage.recommender(inputs, {}).rank(tiny.HISTORIES, ITEMS)
    assert ranking.items.sort().values.tolist() == [list(range(ITEMS))] * len(tiny.HISTORIES)


@given(seed=st.integers(0, 999), depth=st.integers(1, 9))
def test_reordering_moves_the_leaders_and_keeps_the_rest_below_them_in_order(seed, depth):
    random = torch.Generator().manual_seed(seed)
    scores, new = torch.randn(2, 9, generator=random), 9 * torch.randn(2, depth, generator=random)
    before = scores.argsort(descending=True)
    after = reordered(scores, before[:, :depth], new).argsort(descending=True)
    assert torch.equal(after[:, :depth], before.gather(1, new.argsort(descending=True)))
    assert torch.equal(after[:, depth:], before[:, depth:])


def test_a_feature_that_never_varied_in_training_moves_no_score():
    train = random_rows(80, 0)
    inputs = tiny.inputs(**described(train | {"history": train["history"].abs()}))  # all of one length
    ranker = Evidence().ranking(0).ranker(inputs, {})
    torch.nn.init.ones_(ranker.correction.weight)
    features = inputs["features"]["train/features"]
    constant = (features == features[0, 0]).all(0).all(0)
    assert constant.any()
    assert torch.equal(ranker(features - 2 * constant), ranker(features))


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
@pytest.mark.parametrize("steps", [0, 3])
def test_scoring_many_titles_at_once_equals_scoring_each(softmax, steps):
    model = tiny.reasoner(softmax=softmax, reasoning_steps=steps)
    items = torch.randint(ITEMS, (len(tiny.HISTORIES), 4), generator=torch.Generator().manual_seed(0))
    together = tiny.score(model, tiny.HISTORIES, items)
    apart = torch.stack([tiny.score(model, tiny.HISTORIES, column) for column in items.T], 1)
    gradients = (
        torch.autograd.grad(scores.sum(), list(model.parameters()), materialize_grads=True)
        for scores in (together, apart)
    )
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("sign", "weight"), [(1, 0.1), (-1, 0), (0, 0)])
def test_validation_trusts_the_language_model_only_if_it_helps(sign, weight):
    stages = {stage.name: stage for stage in Fusion().stages(Facts(False), seed=0)}
    leaders = stages["leaders"].fit(tiny.inputs(**described(random_rows(80, 0)), ranker={})).tensors
    stage, inputs = stages["weight"], tiny.inputs(leaders=leaders)
    output = stage.finish(inputs, {"log_probs": sign * stage.rows(inputs)["hit"].float()})
    assert output.report["weight"] == output.tensors["weight"] == weight
