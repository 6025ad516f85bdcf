"""The DeepSpeed loop against plain PyTorch, and against itself."""

from unittest.mock import ANY

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import tiny
from vrec.errors import DivergenceError
from vrec.methods.interface import Schedule
from vrec.methods.sasrec import SASRecSettings, TrainSASRec
from vrec.methods.vrec.stages import PretrainVerifiers, TrainReasoner
from vrec.model.prompt import tokenise
from vrec.model.settings import DecodingSettings, LoraSettings, ModelSettings
from vrec.tensors import PAD, take
from vrec_platform.train.batches import Slicer, epoch_batches
from vrec_platform.train.loop import learning_rate

# 11 rows in batches of 5 leave one row for the last update, and so a worker without any.
ROWS, SCHEDULE = (
    11,
    {"epochs": 1, "batch_size": 5, "ramp_steps": 2, "weight_decay": 0.1, "learning_rate": 0.01},
)
MODEL = ModelSettings(**tiny.MODEL)


def tensors():
    generator = torch.Generator().manual_seed(0)
    history = torch.randint(len(tiny.TITLES), (ROWS, 4), generator=generator)
    history[torch.arange(4) < torch.arange(ROWS)[:, None] % 4] = PAD
    rows = {"history": history, "target": torch.randint(len(tiny.TITLES), (ROWS,), generator=generator)}
    collected = {
        "positive": torch.arange(ROWS) % 3 == 0,
        "thoughts": torch.randn(ROWS, 3, 16, generator=generator),
    }
    return {
        "train": rows,
        "valid": rows,
        "tokens": tokenise(tiny.TITLES, MODEL.source, MODEL.prompt),
        "groups": {"groups": tiny.GROUPS},
        "collect": {
            f"{split}/{name}": value for split in ("train", "valid") for name, value in collected.items()
        },
    }


def stage(kind=TrainReasoner, model=None, schedule=None, **fields):
    """All of L_r, L_v with positives and negatives, and L_m."""
    return kind(
        name="joint",
        model=MODEL.model_copy(update=model or {}),
        schedule=Schedule(**SCHEDULE | (schedule or {})),
        **{"seed": 1, "aspects": ("a", "b"), "collected_flags": True, "decoding": DecodingSettings()}
        | fields,
    )


def plain_training(stage):
    """The weights and the last gradient norm from whole batches and torch's own AdamW and clipping."""
    inputs = tiny.inputs(**tensors())
    objective, rows = stage.seeded_objective(inputs), stage.rows(inputs, "train")
    trained = {name: p for name, p in objective.model.named_parameters() if p.requires_grad}
    adam = torch.optim.AdamW([{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in trained.values()])
    for rate, batch in zip(
        (0.005, 0.01, 0.01), epoch_batches(torch.arange(ROWS), 5, stage.seed, 0), strict=True
    ):
        terms, counts = tiny.compute_terms(objective, take(rows, batch)), objective.counts(take(rows, batch))
        counts = {name: max(1, counts[name].sum()) if name in counts else len(batch) for name in terms}
        sum(
            weight * terms[name].sum() / counts[name] for name, weight in objective.coefficients.items()
        ).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
        adam.zero_grad()
    return {name: parameter.detach() for name, parameter in trained.items()}, float(norm)


def distance(weights, other):
    return float(torch.cat([(weights[name] - other[name]).flatten() for name in other]).norm())


def assert_same_update(stage, trained, tolerance):
    """AdamW turns rounding in a gradient near zero into a whole step, so errors are compared by norm."""
    expected, norm = plain_training(stage)
    initial = dict(
        stage.seeded_objective(tiny.inputs(**tensors())).model.requires_grad_(False).named_parameters()
    )
    assert trained.weights.keys() == expected.keys()
    assert distance(trained.weights, expected) < tolerance * distance(initial, expected)
    assert trained.history[0].values["train/gradient_norm"] == pytest.approx(norm, rel=tolerance)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
@pytest.mark.parametrize(("count", "micro_batch_size"), [(1, None), (1, 2), (2, None), (2, 1), (2, 2)])
def test_any_slicing_gives_the_plain_update(workers, tmp_path, count, micro_batch_size, zero_stage):
    trained = workers[count].train(
        stage(), tensors(), tmp_path, zero_stage=zero_stage, micro_batch_size=micro_batch_size
    )
    assert_same_update(stage(), trained, 2e-3)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_activation_checkpointing_gives_it_too(workers, tmp_path, zero_stage):
    subject = stage(model={"softmax": "catalogue"})
    options = {"zero_stage": zero_stage, "micro_batch_size": 2, "activation_checkpointing": True}
    assert_same_update(subject, workers[2].train(subject, tensors(), tmp_path, **options), 2e-3)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_an_offloaded_optimiser_gives_it_too_across_a_resume(workers, tmp_path, zero_stage):
    options = {"zero_stage": zero_stage, "micro_batch_size": 2, "offload_optimizer": True}
    assert workers[2].train(stage(), tensors(), tmp_path, stop_at=2, **options) is None
    assert_same_update(stage(), workers[2].train(stage(), tensors(), tmp_path, stop_at=1, **options), 2e-3)


def test_a_pretrained_backbone_is_checkpointed_from_the_first_update(workers, saved_backbone):
    subject = stage(model={"backbone": saved_backbone, "softmax": "catalogue"})
    plain, checkpointed = (workers[1].saved_activations(subject, tensors(), flag) for flag in (False, True))
    assert checkpointed < plain / 2


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_lora_gives_it_too_and_stores_no_backbone(workers, tmp_path, saved_backbone, zero_stage):
    subject = stage(model={"backbone": saved_backbone, "lora": LoraSettings(rank=2)})
    options = {"zero_stage": zero_stage, "micro_batch_size": 2, "activation_checkpointing": True}
    trained = workers[2].train(subject, tensors(), tmp_path, **options)
    assert_same_update(subject, trained, 2e-3)
    stored = [name for name in trained.weights if name.startswith(("backbone", "token_head"))]
    assert len(stored) == 2 * 7 * 2  # layers × linear maps × factors
    assert all(".lora_" in name for name in stored)


OTHER_STAGES = {
    "verifiers on thoughts": stage(PretrainVerifiers),
    "verifiers through a frozen model": stage(verifiers_only=True, model={"placeholder": True}),
    "gpt2 without thoughts": stage(
        aspects=(),
        model={"reasoning_steps": 0, "scratch": MODEL.scratch.model_copy(update={"architecture": "gpt2"})},
    ),
    "sasrec": TrainSASRec(
        name="sasrec", model=SASRecSettings(width=8, dropout=0), schedule=Schedule(**SCHEDULE), seed=1
    ),
}


@pytest.mark.parametrize("zero_stage", [2, 3])
@pytest.mark.parametrize("name", OTHER_STAGES)
def test_every_kind_of_stage_gives_it(workers, tmp_path, name, zero_stage):
    trained = workers[2].train(
        OTHER_STAGES[name], tensors(), tmp_path, zero_stage=zero_stage, micro_batch_size=2
    )
    assert_same_update(OTHER_STAGES[name], trained, 2e-2)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_bf16_follows_fp32(workers, tmp_path, zero_stage, offload):
    subject = stage(aspects=())
    trained = workers[2].train(
        subject,
        tensors(),
        tmp_path,
        zero_stage=zero_stage,
        precision="bf16",
        micro_batch_size=2,
        offload_optimizer=offload,
    )
    assert_same_update(subject, trained, 0.15)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_master_weights_keep_updates_too_small_for_bf16(workers, tmp_path, zero_stage):
    subject = stage(schedule={"learning_rate": 1e-6})
    trained = workers[2].train(subject, tensors(), tmp_path, zero_stage=zero_stage, precision="bf16")
    initial = subject.seeded_objective(tiny.inputs(**tensors())).model.state_dict()
    for name in ("backbone.decoder.norm.weight", "thought_head.value.weight"):
        assert 0 < (trained.weights[name] - initial[name]).abs().max() < 5e-6


def test_validation_counts_each_row_once_at_any_worker_count(workers, tmp_path):
    one, two = (
        workers[count].train(stage(), tensors(), tmp_path, micro_batch_size=3).report for count in (1, 2)
    )
    del one["rows_per_second"], two["rows_per_second"]
    assert one == pytest.approx(two, rel=1e-3, abs=1e-5)
    assert {"best/entropy/step_3", "best/router_share/a", "best/monotonicity", "best/ndcg_at_3"} <= one.keys()


@pytest.mark.parametrize(
    ("zero_stage", "precision"), [(1, "fp32"), (2, "fp32"), (3, "fp32"), (1, "bf16"), (3, "bf16")]
)
def test_a_stopped_stage_resumes_to_exactly_the_same_weights(workers, tmp_path, zero_stage, precision):
    subject = stage(model={"dropout": 0.2}, schedule={"epochs": 3, "patience": 3, "select": "loss"})
    options = {"zero_stage": zero_stage, "precision": precision}
    unbroken = workers[2].train(subject, tensors(), tmp_path / "unbroken", **options)
    for stop_at in (3, 4):  # at the end of an epoch, and inside one
        assert workers[2].train(subject, tensors(), tmp_path, stop_at, **options) is None
    assert len(list(tmp_path.glob("checkpoints/stage-0*"))) == 2
    resumed = workers[2].train(subject, tensors(), tmp_path, stop_at=2, **options)  # a fresh start would stop
    assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)
    assert resumed.report == unbroken.report | {"rows_per_second": ANY}


def test_another_worker_count_and_zero_stage_can_resume(workers, tmp_path):
    workers[2].train(stage(), tensors(), tmp_path, stop_at=2, zero_stage=3)
    assert_same_update(stage(), workers[1].train(stage(), tensors(), tmp_path, stop_at=1), 2e-3)


def test_a_half_written_checkpoint_gives_way_to_the_one_before(workers, tmp_path):
    subject = stage(schedule={"epochs": 2, "patience": 2, "select": "loss"})
    unbroken = workers[1].train(subject, tensors(), tmp_path / "unbroken")
    workers[1].train(subject, tensors(), tmp_path, stop_at=5, checkpoint_seconds=0)
    older, latest = sorted(tmp_path.glob("checkpoints/stage-0*"))
    assert older.name == "stage-0000000004.safetensors"
    latest.write_bytes(latest.read_bytes()[:-100])
    assert_close(
        workers[1].train(subject, tensors(), tmp_path, stop_at=3).weights, unbroken.weights, rtol=0, atol=0
    )


def test_training_stops_early_and_keeps_the_best_epoch(workers, tmp_path):
    data = tensors()
    data["valid"] = data["train"] | {"target": data["train"]["target"].roll(1)}  # so that it overfits
    subject = stage(
        aspects=(),
        schedule={"epochs": 60, "patience": 2, "select": "loss", "learning_rate": 0.03},
        model={"softmax": "catalogue"},
    )
    trained = workers[1].train(subject, data, tmp_path)
    losses = [point.values["valid/recommendation"] for point in trained.history if "epoch" in point.values]
    assert trained.report["best_epoch"] == losses.index(min(losses)) + 1 == len(losses) - 2 < 58
    model = subject.recommender(tiny.inputs(**data), trained.weights).model
    with torch.no_grad():
        log_probs = tiny.score(model, data["valid"]["history"], data["valid"]["target"])
    assert float(-log_probs.sum() / model.get_title_lengths(data["valid"]["target"]).sum()) == pytest.approx(
        min(losses), rel=1e-4
    )


def test_a_nan_on_one_worker_stops_all_and_names_the_term(workers, tmp_path):
    data = tensors()
    data["collect"]["train/thoughts"][4] = torch.nan
    with pytest.raises(DivergenceError, match=r"Stage joint diverged .* term 'verifier' is nan"):
        workers[2].train(stage(PretrainVerifiers), data, tmp_path)


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=40),
    st.integers(1, 200),
    st.integers(1, 5),
    st.booleans(),
)
def test_slices_hold_each_row_once_in_equally_many_passes(costs, budget, count, by_rows):
    lengths, rows = torch.tensor(costs), torch.arange(len(costs))
    slicers = [
        Slicer(rows // 3, lengths, None if by_rows else torch.ones_like(rows), budget, rank, count)
        for rank in range(count)
    ]
    slices = [list(slicer(rows)) for slicer in slicers]
    real = [part for worker in slices for part, weight in worker if weight]
    assert len({len(worker) for worker in slices}) == 1
    assert sorted(torch.cat(real).tolist()) == rows.tolist()
    assert not by_rows or max(map(len, real)) <= budget


def test_an_epoch_has_each_row_once_and_keeps_chains_together():
    chains = torch.arange(30) % 10
    first, again, second = (torch.cat(epoch_batches(chains, 4, seed=0, epoch=epoch)) for epoch in (0, 0, 1))
    assert first.tolist() == again.tolist() != second.tolist()
    assert sorted(first.tolist()) == list(range(30))
    assert len(chains[first].unique_consecutive()) == 10


def test_the_rate_rises_then_falls():
    schedule = Schedule(learning_rate=1, ramp_steps=2)
    assert [learning_rate(schedule, step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
