"""Exports, and recommending from them, for every method."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vrec
from tests import tiny
from vrec import export
from vrec.errors import DataError
from vrec.methods import find_method
from vrec.methods.interface import Facts, FitStage
from vrec.model.prompt import tokenise
from vrec.recommending import Model, Protocol
from vrec.settings import merged
from vrec.tensors import PAD

IDS = tiny.CATALOGUE.ids
HISTORIES = [[IDS[item] for item in history if item != PAD] for history in tiny.HISTORIES.tolist()]
PROTOCOL = Protocol(history_length=4, depth=5, batch_size=2, bf16=False)
VREC = {"model": tiny.MODEL, "verifier": {"aspects": ["title", "collaborative"]}, "decoding": {"beams": 12}}
CASES = {
    "popularity": ("popularity", {}),
    "transitions": ("transitions", {}),
    "sasrec": ("sasrec", {"model": {"width": 8}}),
    "vrec": ("vrec", VREC),
    "catalogue": (
        "vrec",
        merged(VREC, {"model": {"softmax": "catalogue", "scratch": {"architecture": "gpt2"}}}),
    ),
    "lora": ("vrec", merged(VREC, {"model": {"lora": {"rank": 2}, "placeholder": True}})),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, saved_backbone):
    """For each case: the model as its run holds it, its export's folder, and that export loaded."""
    made = {}
    for case, (name, settings) in CASES.items():
        folder = tmp_path_factory.mktemp(case)
        if case == "lora":
            settings = merged(
                settings, {"model": {"backbone": str(shutil.copytree(saved_backbone, folder / "base"))}}
            )
        method = find_method(name)(**settings)
        card = export.Card(
            method=name,
            settings=method.model_dump(mode="json"),
            facts=Facts(False),
            protocol=PROTOCOL,
            run_id="",
            labels=[],
        )
        inputs, stage = outputs(method, card.ranker()), card.ranker()
        original = Model(stage.recommender(inputs, inputs[stage.name]), tiny.CATALOGUE, PROTOCOL, "cpu")
        export.save(folder, card, inputs)
        shutil.rmtree(folder / "base", ignore_errors=True)
        made[case] = original, folder, vrec.load(folder, "cpu")
    return made


def outputs(method, stage):
    """What its stages might have stored."""
    if isinstance(stage, FitStage):
        return tiny.inputs(**{stage.name: stage.fit(tiny.inputs()).tensors})
    earlier = {}
    if hasattr(method, "verifier"):
        tokens = tokenise(tiny.TITLES, method.model.source, method.model.prompt)
        earlier = {"tokens": tokens, "groups": {"groups": tiny.GROUPS}, "warmup": {}, "pretrain": {}}
    trained = stage.seeded_objective(tiny.inputs(**earlier)).model.named_parameters()
    weights = {name: 0.25 * torch.randn_like(value) for name, value in trained if value.requires_grad}
    return tiny.inputs(**earlier, **{stage.name: weights})


def ids(lists):
    return [[item.id for item in items] for items in lists]


@pytest.mark.parametrize("case", CASES)
def test_an_export_ranks_exactly_as_its_run(models, case):
    original, folder, loaded = models[case]
    assert loaded.recommend(HISTORIES, 5) == original.recommend(HISTORIES, 5)
    assert loaded.explain(HISTORIES[1]) == original.explain(HISTORIES[1])
    assert {file.suffix for file in folder.rglob("*.*")} == {".json", ".safetensors"}


@pytest.mark.parametrize("case", ["sasrec", "vrec", "catalogue", "lora"])
def test_loaded_weights_are_aligned_wherever_they_lay_in_their_file(models, case):
    assert {weight.data_ptr() % 64 for weight in models[case][2]._recommender.parameters()} == {0}


@pytest.mark.parametrize("case", ["transitions", "sasrec", "vrec", "catalogue"])
@given(
    history=st.lists(st.sampled_from(IDS), min_size=1, max_size=9),
    candidates=st.none() | st.sets(st.sampled_from(IDS), min_size=1),
    exclude_seen=st.booleans(),
    k=st.integers(1, 14),
)
def test_restrictions_only_strike_items_from_the_whole_ranking(
    models, case, history, candidates, exclude_seen, k
):
    model = models[case][2]
    (whole,) = ids(model.recommend([history], len(IDS)))
    assert sorted(whole) == sorted(IDS)
    allowed = set(candidates or IDS) - set(history if exclude_seen else [])
    restricted = model.recommend([history], k, candidates=candidates, exclude_seen=exclude_seen)
    assert ids(restricted) == [[item for item in whole if item in allowed][:k]]


def test_only_the_latest_items_count_and_an_empty_history_gets_the_most_chosen(models):
    model = models["vrec"][2]
    long, empty, cut = ids(model.recommend([[IDS[3], *HISTORIES[1]], [], HISTORIES[1]], 5))
    assert long == cut
    assert empty == [IDS[item] for item in sorted(tiny.TARGETS.tolist())]
    assert model.recommend([]) == []


def test_unknown_items_are_refused_unless_they_are_to_be_skipped(models):
    model = models["vrec"][2]
    with pytest.raises(DataError, match="'nobody'"):
        model.recommend([[IDS[0], "nobody"]])
    assert model.recommend([[IDS[0], "nobody"]], skip_unknown=True) == model.recommend([[IDS[0]]])
    with pytest.raises(DataError, match="not a list of item ids"):
        model.recommend(HISTORIES[1])


def test_an_explanation_names_each_verifiers_group_at_each_step(models):
    steps = models["vrec"][2].explain(HISTORIES[1])
    reasoner = models["vrec"][2]._recommender.model
    verdict = reasoner.reason(reasoner.prepare(tiny.HISTORIES[1:2])).verdict
    assert [[check.aspect for check in step] for step in steps] == [["title", "collaborative"]] * 3
    for step, predicted in zip(steps, verdict.log_probs[0].argmax(-1), strict=True):
        assert sum(check.weight for check in step) == pytest.approx(1)
        for check, groups, group in zip(step, tiny.GROUPS.T, predicted, strict=True):
            assert check.group
            assert set(check.group) <= {tiny.TITLES[item] for item in (groups == group).nonzero()}
    assert models["sasrec"][2].explain(HISTORIES[1]) == []


def test_loading_needs_no_engine(models):
    folder = str(models["lora"][1])
    code = f"import sys, vrec; vrec.load({folder!r}).recommend([['item-1']]); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert {"ray", "mlflow", "deepspeed", "vrec_platform", "polars"}.isdisjoint(loaded)


def test_a_damaged_or_later_export_is_refused(models, tmp_path):
    folder = shutil.copytree(models["sasrec"][1], tmp_path / "copy")
    (folder / "tensors.safetensors").write_bytes(b"cut short")
    with pytest.raises(DataError, match="not a whole export"):
        vrec.load(folder)
    (folder / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(DataError, match="Upgrade vrec"):
        vrec.load(folder)
