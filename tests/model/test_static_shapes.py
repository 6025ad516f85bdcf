"""The path of a GPU, run on a CPU: padding to buckets, fake tensors, compilation and the shared cache."""

import logging
from itertools import count

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from tests import tiny
from tests.model.test_reasoner import CHAIN, assert_matches_reference
from vrec.methods.fusion.reranking import RerankingObjective
from vrec.methods.setrec import SetModel, SetObjective, SetSettings
from vrec.methods.vrec.objectives import ReasonerObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.reinforcement import ExplorationSettings, ReinforcementObjective
from vrec.methods.vrec.settings import LossSettings
from vrec.model.backbone import Execution
from vrec.model.batch import MAX_BUCKET_COUNT, ROWS, Batch, ShapeBuckets, copy_padded
from vrec.model.layers import can_compile
from vrec.model.memory import run_within_memory
from vrec.model.settings import BackboneSettings, DecodingSettings
from vrec.tensors import PAD

ITEMS = torch.tensor([[1, 4, 9], [2, 1, 0], [7, 7, 8], [0, 3, 5], [11, 9, 6]])
ROW_TABLE = tiny.ROWS | {"items": ITEMS, "prior": ITEMS / 10, "hit": tiny.TARGETS[:, None] == ITEMS}


def build_set_objective():
    torch.manual_seed(0)
    settings, embeddings = (
        BackboneSettings(scratch=tiny.MODEL["scratch"]),
        torch.randn(2, len(tiny.TITLES), 4),
    )
    model = SetModel(settings, SetSettings(hidden=(8,)), *embeddings)
    return SetObjective(model, {"recommendation": 1.0, "reconstruction": 0.5})


OBJECTIVES = {
    "vocabulary": lambda: ReasonerObjective(tiny.reasoner(placeholder=True), LossSettings(), "ab"),
    "catalogue": lambda: ReasonerObjective(tiny.reasoner(softmax="catalogue"), LossSettings(), "ab"),
    "no thoughts": lambda: ReasonerObjective(tiny.reasoner(reasoning_steps=0), LossSettings()),
    "reranking": lambda: RerankingObjective(tiny.reasoner(softmax="catalogue"), LossSettings(), "ab", 1.0),
    "reinforcement": lambda: ReinforcementObjective(
        tiny.reasoner(verifiers=False), ExplorationSettings(paths=3)
    ),
    "sets": build_set_objective,
}


def pad_batch(batch, extra):
    shapes = batch.get_shapes({name: size + extra for name, size in batch.get_sizes().items()})
    return {
        name: copy_padded(tensor, torch.empty(shapes[name], dtype=tensor.dtype))
        for name, tensor in batch.tensors.items()
    }


def compute_terms_and_gradients(objective, function, tensors):
    terms = {name: values[: len(ITEMS)] for name, values in function(tensors).items()}
    loss = sum(terms[name].sum() for name in objective.coefficients)
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    return terms, torch.autograd.grad(loss, parameters, materialize_grads=True)


def prepare_case(name):
    """Return the objective on the static layout, a padded batch, and the results of the CPU's layout."""
    objective = OBJECTIVES[name]()
    expected = compute_terms_and_gradients(objective, objective, objective.collate(ROW_TABLE).tensors)
    objective.model.backbone.execution = Execution(static=True)
    return objective, pad_batch(objective.collate(ROW_TABLE), extra=3), expected


@pytest.fixture(autouse=True)
def _noise_that_ignores_padding(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda thoughts: thoughts.detach().sin())


@pytest.mark.parametrize("name", OBJECTIVES)
def test_padding_changes_no_term_or_gradient(name):
    objective, tensors, expected = prepare_case(name)
    assert objective.HAS_STATIC_SHAPES
    assert_close(compute_terms_and_gradients(objective, objective, tensors), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_forward_and_backward_run_on_fake_tensors(name):
    objective, tensors, (_, expected_gradients) = prepare_case(name)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake_tensors = {name: mode.from_tensor(tensor) for name, tensor in tensors.items()}
        _, gradients = compute_terms_and_gradients(objective, objective, fake_tensors)
    assert [gradient.shape for gradient in gradients] == [gradient.shape for gradient in expected_gradients]


@pytest.mark.parametrize("name", ["vocabulary", "reranking", "sets"])
def test_whole_objective_compiles_as_one_graph(name):
    objective, tensors, expected = prepare_case(name)
    compiled = torch.compile(objective, fullgraph=True, dynamic=False, backend="aot_eager")
    assert_close(compute_terms_and_gradients(objective, compiled, tensors), expected, rtol=1e-3, atol=1e-3)


def test_one_compiled_layer_serves_every_layer_pass_and_shape():
    graphs, model = [], tiny.reasoner(prompt={"instruction": "Two groups of queries. " * 4}).train()
    model.backbone.execution = Execution(True, lambda graph, _: graphs.append(graph) or graph)
    assert_matches_reference(model)
    model.zero_grad()
    assert_matches_reference(model, CHAIN, checkpointed=True)
    assert model.backbone.runtime.compiler.failure is None
    assert len(graphs) == 1


def fail_to_compile(graph, inputs):
    raise OSError("no C compiler")


def miscompile(graph, inputs):
    return lambda *arguments: [2 * output for output in graph(*arguments)]


@pytest.mark.parametrize(("backend", "reason"), [(fail_to_compile, "no C compiler"), (miscompile, "differs")])
def test_failed_compilation_falls_back_to_eager_and_logs_the_reason(backend, reason, caplog):
    model = tiny.reasoner()
    model.backbone.execution = Execution(True, backend)
    with caplog.at_level(logging.WARNING, "vrec"):
        assert_matches_reference(model)
    assert reason in caplog.text


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
def test_search_on_padded_passes_and_shared_buffers_matches_the_cpu_layout(
    saved_backbone, softmax, monkeypatch
):
    monkeypatch.setattr("vrec.model.kv_cache._MIN_CAPACITY", 4)  # so that the buffers grow during the search
    model = tiny.reasoner(backbone=saved_backbone, softmax=softmax)
    recommender = TitleRecommender(tiny.inputs(), model, DecodingSettings(beams=4))
    batches = (tiny.HISTORIES, tiny.HISTORIES[:1], CHAIN)
    expected = [vars(recommender.rank(histories, 4)) for histories in batches]
    model.backbone.execution = Execution(static=True, capture=True)
    assert_close(
        [vars(recommender.rank(histories, 4)) for histories in batches], expected, rtol=1e-4, atol=1e-4
    )
    assert not model.backbone.runtime.buffers_lock.locked()


def test_search_recovers_from_running_out_of_memory_while_the_cache_grows(monkeypatch):
    model = tiny.reasoner()
    recommender = TitleRecommender(tiny.inputs(), model, DecodingSettings())
    expected, allocations, allocate = recommender.rank(tiny.HISTORIES, 4), count(), torch.Tensor.new_empty

    def fail_second_allocation(tensor, *shape):
        if next(allocations) == 1:
            raise torch.OutOfMemoryError
        return allocate(tensor, *shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", fail_second_allocation)
    model.backbone.execution = Execution(static=True, capture=True)
    assert_close(vars(recommender.rank(tiny.HISTORIES, 4)), vars(expected), rtol=1e-4, atol=1e-4)
    assert next(allocations) > 2


def test_can_compile_reports_a_missing_compiler():
    assert can_compile("cpu", "aot_eager")
    assert not can_compile("cpu", fail_to_compile)


@torch.no_grad()
def test_two_live_batches_do_not_share_cache_buffers():
    model = tiny.reasoner()
    expected = tiny.score(model, tiny.HISTORIES, ITEMS)
    model.backbone.execution = Execution(static=True, capture=True)
    first = model.reason(model.prepare(tiny.HISTORIES, ITEMS))
    tiny.score(model, CHAIN, ITEMS)
    assert_close(model.score_titles(first).log_probs, expected, rtol=1e-4, atol=1e-4)


def test_shape_buckets_hold_their_batches_and_stay_within_the_limit():
    buckets, results = ShapeBuckets(), []
    for row_count in [*(2**power for power in range(4, MAX_BUCKET_COUNT + 5)), 1000]:
        batch = Batch()
        batch.add("values", torch.full((row_count,), PAD), ROWS)
        batch.add_token_axis(ROWS)
        results.append((row_count, buckets.select(batch)))
    assert results.pop(MAX_BUCKET_COUNT)[1] is None
    assert all(row_count <= sizes["rows"] <= 1.2 * row_count + 1 for row_count, sizes in results)
    assert len(buckets.buckets) == MAX_BUCKET_COUNT


def test_batch_that_runs_out_of_memory_is_repeated_in_halves():
    def run(chunk, limit):
        if chunk.stop - chunk.start > limit:
            raise torch.OutOfMemoryError
        return list(range(10))[chunk]

    device = torch.device("cpu")
    results = run_within_memory(lambda chunk: run(chunk, 3), torch.ones(10), device)
    assert results == [[0, 1], [2, 3, 4], [5, 6], [7, 8, 9]]
    with pytest.raises(torch.OutOfMemoryError):
        run_within_memory(lambda chunk: run(chunk, 0), torch.ones(10), device)
