"""The model and its search, in fp32."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tests import tiny
from vrec.inference import ready_for_inference
from vrec.methods.vrec.objectives import ReasonerObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.settings import LossSettings
from vrec.model.settings import DecodingSettings
from vrec.tensors import moved

pytestmark = pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])


def test_loss_and_gradients(saved_backbone, softmax):
    model, gradients = tiny.reasoner(backbone=saved_backbone, softmax=softmax), []
    for device in ("cpu", "cuda"):
        objective = ReasonerObjective(copy.deepcopy(model), LossSettings(), "ab").to(device)
        terms = tiny.compute_terms(objective, tiny.ROWS)
        sum(terms[name].sum() for name in objective.coefficients).backward()
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in objective.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_rankings(saved_backbone, softmax):
    model, rankings = tiny.reasoner(backbone=saved_backbone, softmax=softmax), []
    for device in ("cpu", "cuda"):
        recommender = TitleRecommender(tiny.inputs(), copy.deepcopy(model), DecodingSettings())
        ready_for_inference(recommender, torch.device(device), torch.float32)
        rankings.append(moved(vars(recommender.rank(tiny.HISTORIES.to(device), 5)), "cpu"))
    assert_close(*rankings, rtol=1e-3, atol=1e-3)
