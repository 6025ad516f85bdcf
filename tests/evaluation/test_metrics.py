from math import log2

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score, top_k_accuracy_score

from tests import tiny
from vrec.data.catalogue import Catalogue
from vrec.errors import DivergenceError
from vrec.evaluation.diagnostics import donors
from vrec.evaluation.metrics import row_scores, target_ranks
from vrec.evaluation.significance import holm, mean_intervals, p_values
from vrec.evaluation.slices import slices
from vrec.evaluation.thoughts import homogeneity
from vrec.methods.interface import Candidates, Recommender


def recommender(titles, train_targets=(0,)):
    catalogue = Catalogue([str(n) for n in range(len(titles))], list(titles), [None] * len(titles))
    return Recommender(catalogue, {"target": torch.tensor(train_targets)})


def scored(ranker, scores, targets, k):
    ranking = ranker.select(Candidates.everything(torch.as_tensor(scores)), k)
    return row_scores(target_ranks(ranking, torch.as_tensor(targets), ranker.titles), [k])


def test_by_item_and_by_title_on_a_worked_example():
    # The ranking is items 0 to 4, so the distinct titles are a, b, c.
    scores = scored(recommender("aabac"), [[5.0, 4, 3, 2, 1]] * 4, [1, 2, 3, 4], k=3)
    assert scores["recall_at_3"].tolist() == [1, 1, 0, 0]
    assert scores["ndcg_at_3"].tolist() == pytest.approx([1 / log2(3), 0.5, 0, 0])
    assert scores["title_recall_at_3"].tolist() == [1, 1, 1, 1]
    assert scores["title_ndcg_at_3"].tolist() == pytest.approx([1, 1 / log2(3), 1, 0.5])


@pytest.mark.parametrize("k", [1, 5, 10])
def test_metrics_agree_with_scikit_learn(k):
    random = np.random.default_rng(0)
    predictions, targets = random.normal(size=(200, 30)).astype(np.float32), random.integers(30, size=200)
    scores = scored(recommender([str(n) for n in range(30)]), predictions, targets, k)
    assert float(scores[f"ndcg_at_{k}"].mean()) == pytest.approx(
        ndcg_score(np.eye(30)[targets], predictions, k=k)
    )
    assert float(scores[f"recall_at_{k}"].mean()) == pytest.approx(
        top_k_accuracy_score(targets, predictions, k=k, labels=range(30))
    )


def test_mrr_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    predictions, targets = random.normal(size=(200, 30)).astype(np.float32), random.integers(30, size=200)
    scores = scored(recommender([str(n) for n in range(30)]), predictions, targets, 30)
    expected = label_ranking_average_precision_score(np.eye(30)[targets], predictions)
    assert float(scores["mrr_at_30"].mean()) == pytest.approx(expected)


def test_slices_on_a_worked_example():
    history = torch.zeros(4, 10, dtype=torch.long).masked_fill(
        torch.arange(10) < torch.tensor([[8], [7], [1], [0]]), -1
    )
    rows = {"history": history, "target": torch.tensor([0, 1, 2, 3]), "tied": torch.tensor([1, 0, 0, -1])}
    found = slices(rows, popularity=torch.tensor([9, 1, 9, 0, 2]))
    assert {name: mask.nonzero()[:, 0].tolist() for name, mask in found.items()} == {
        "same_time": [0],
        "later": [1, 2],
        "popular": [0, 2],
        "tail": [1, 3],
        "history_1_to_2": [0],
        "history_3_to_9": [1, 2],
        "history_from_10": [3],
    }


@given(
    st.lists(
        st.tuples(st.sampled_from("abcd"), st.sampled_from([-np.inf, -2, -0.0, 0.0, 1e-30, 3])), min_size=2
    ),
    st.integers(1, 8),
)
def test_selection_equals_a_plain_sort(items, k):
    titles, scores = zip(*items, strict=True)
    ranking = recommender(titles, [1]).select(
        Candidates.everything(torch.tensor([scores], dtype=torch.float)), k
    )
    order = sorted(range(len(items)), key=lambda item: (-scores[item], item != 1, item))
    firsts = [
        item
        for place, item in enumerate(order)
        if titles[item] not in [titles[other] for other in order[:place]]
    ]
    assert ranking.items[0].tolist() == (order + [tiny.PAD] * k)[:k]
    assert ranking.title_items[0].tolist() == (firsts + [tiny.PAD] * k)[:k]


def test_nan_scores_are_refused():
    with pytest.raises(DivergenceError):
        scored(recommender("ab"), [[float("nan"), 0.0]], [0], 1)


def test_the_interval_of_independent_rows_is_the_normal_one():
    values = np.random.default_rng(0).normal(size=(1, 2000))
    margin = 1.96 * values.std() / 2000**0.5
    assert mean_intervals(values, range(2000))[0] == pytest.approx(
        (values.mean() - margin, values.mean() + margin), abs=0.1 * margin
    )


def test_repeating_a_users_row_does_not_narrow_the_interval():
    values, users = np.random.default_rng(0).normal(size=(1, 50)), np.arange(50)
    assert mean_intervals(values.repeat(20, 1), users.repeat(20))[0] == pytest.approx(
        mean_intervals(values, users)[0]
    )


@given(st.lists(st.integers(0, 6), min_size=2, max_size=40))
def test_donors_are_other_users(users):
    users = torch.tensor(users)
    chosen = donors(users)
    assert sorted(chosen.tolist()) == list(range(len(users)))
    assert users.bincount().max() > len(users) // 2 or (users[chosen] != users).all()


def test_with_one_row_for_each_user_the_t_test_is_the_paired_one():
    first, second = np.random.default_rng(0).normal(size=(2, 40))
    expected = ttest_rel(first, second).pvalue
    assert p_values([first - second], range(40)) == pytest.approx([expected])
    assert p_values([(first - second).repeat(5)], np.arange(40).repeat(5)) == pytest.approx([expected])
    assert p_values(np.zeros((1, 40)), range(40)) == [1]


def test_holms_correction_on_a_worked_example():
    assert holm([0.04, 0.01, 0.9, 0.03]) == pytest.approx([0.09, 0.04, 0.9, 0.09])


def test_homogeneity_is_the_mean_cosine_between_different_rows():
    alike, apart = [[1.0, 0], [2, 0], [3, 0]], [[1.0, 0], [0, 2], [-3, 0]]
    assert homogeneity(torch.tensor([alike, apart]).transpose(0, 1)).tolist() == pytest.approx([1, -1 / 3])
