"""Compiled layers and CUDA graphs are in use, and agree with the eager passes."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tests import tiny
from tests.model.test_static_shapes import OBJECTIVES, ROW_TABLE
from vrec.inference import ready_for_inference
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.model.backbone import Execution
from vrec.model.graphs import GraphRunner
from vrec.model.settings import DecodingSettings
from vrec.tensors import take
from vrec_platform.train.loss import LossModule, add_loss_weights

DEVICE = torch.device("cuda", 0)


def compute_gradient(module, row_indices):
    batch = module.objective.collate(take(ROW_TABLE, torch.tensor(row_indices)))
    add_loss_weights(batch, torch.ones(len(row_indices)), list(module.objective.coefficients.values()))
    module.zero_grad()
    loss, sums = module(batch)
    loss.backward()
    return sums, torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_replayed_training_passes_match_eager_passes(name, recompute, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda thoughts: thoughts.detach().sin())
    objective = OBJECTIVES[name]().to(DEVICE)
    eager = LossModule(copy.deepcopy(objective), DEVICE, capture=False)
    eager.objective.model.backbone.execution = Execution()
    if recompute:
        objective.checkpoint_activations()
    captured = LossModule(objective, DEVICE, capture=True)
    large, small = [0, 1, 2, 3, 4] * 8, [1, 3]
    for row_indices in (small, large, small, large[::-1], small[::-1]):
        sums, gradient = compute_gradient(captured, row_indices)
        expected_sums, expected_gradient = compute_gradient(eager, row_indices)
        assert_close(sums, expected_sums, rtol=1e-3, atol=1e-3)
        assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    assert (objective.model.backbone.runtime.compiler.failure, captured.graphs.failure) == (None, None)
    assert captured.graphs.graph_count == 2


def test_search_replays_graphs_and_matches_eager_passes(saved_backbone):
    recommender = TitleRecommender(tiny.inputs(), tiny.reasoner(backbone=saved_backbone), DecodingSettings())
    ready_for_inference(recommender, DEVICE, torch.float32)
    batches = [
        histories.to(DEVICE) for histories in (tiny.HISTORIES, tiny.HISTORIES[:1], tiny.HISTORIES.flip(0))
    ]
    rankings = [vars(recommender.rank(histories, 5)) for histories in batches]
    runtime = recommender.model.backbone.runtime
    assert (runtime.compiler.failure, runtime.graphs.failure) == (None, None)
    assert runtime.graphs.graph_count > 1
    recommender.model.backbone.execution = Execution()
    assert_close(
        rankings, [vars(recommender.rank(histories, 5)) for histories in batches], rtol=1e-3, atol=1e-3
    )


def test_each_replay_draws_new_random_numbers():
    runner, inputs = GraphRunner(DEVICE), {"values": torch.ones(1000)}

    def drop(tensors):
        return {"values": torch.nn.functional.dropout(tensors["values"])}

    first, second = (runner.run(drop, inputs, {"values": (1000,)}, 0)["values"].clone() for _ in range(2))
    assert runner.failure is None
    assert not torch.equal(first, second)


def test_function_that_reads_a_tensor_runs_eagerly_and_logs_why(caplog):
    runner = GraphRunner(DEVICE)

    def scale(tensors):
        return {"values": tensors["values"] * float(tensors["values"].sum())}

    for value in (1.0, 2.0):
        outputs = runner.run(scale, {"values": torch.full((2,), value)}, {"values": (3,)}, 0)
        assert outputs["values"].tolist() == [2 * value**2, 2 * value**2, 0]
    assert "capture failed" in caplog.text
    assert torch.rand(2, device=DEVICE).isfinite().all()  # the generator has left capture mode
