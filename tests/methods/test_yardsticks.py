from math import sqrt

import pytest
import torch

from tests import tiny
from vrec.methods import find_method
from vrec.methods.interface import Facts
from vrec.tensors import PAD

TRAIN = {"history": torch.tensor([[0, 1], [PAD, 1], [PAD, 3]]), "target": torch.tensor([2, 2, 5])}


def fitted(name):
    (stage,) = find_method(name)().stages(Facts(has_categories=False), seed=0)
    inputs = tiny.inputs(train=TRAIN)
    return stage.recommender(inputs, stage.fit(inputs).tensors)


def test_popularity_ranks_by_training_targets():
    assert fitted("popularity").rank(tiny.HISTORIES, 4).items.tolist() == [[2, 5, 0, 1]] * 5


def test_transitions_on_a_worked_example():
    # C[0, 2] = 0.7 and C[1, 2] = 2, so S[2, 0] = 0.35 and S[2, 1] = 1 before the rows are scaled.
    ranking = fitted("transitions").rank(torch.tensor([[0, 2]]), 4)
    assert ranking.items.tolist() == [[1, 2, 0, 5]]
    assert ranking.scores[0].tolist() == pytest.approx(
        [1 / sqrt(6.35), 0.6 * 0.7 / sqrt(5.7), 0.35 / sqrt(6.35), 0]
    )
