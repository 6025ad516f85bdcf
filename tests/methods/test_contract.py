"""What every method promises, the one in docs/adding.md included."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch

import vrec
import vrec.methods
from tests import tiny
from tests.methods.training import outputs_of
from tests.vrec_platform.train.workers import Workers
from vrec import export
from vrec.data.catalogue import Catalogue
from vrec.methods import find_method, method_names
from vrec.methods.interface import Facts
from vrec.recommending import Model, Protocol
from vrec.settings import merged
from vrec.tensors import PAD

COUNT, STRIDE = 24, 7
TITLES = [f"{colour} {thing}" for colour in ("Red", "Green", "Blue", "Grey") for thing in "ABCDEF"]
TITLES[5] = TITLES[17] = TITLES[0]
CATALOGUE = Catalogue([f"id-{n}" for n in range(COUNT)], TITLES, [None] * COUNT)
PROTOCOL = Protocol(history_length=3, depth=5, batch_size=64, bf16=False)


def planted(rows, seed):
    """The target is STRIDE after the last item, and every eighth is item 1."""
    random = torch.Generator().manual_seed(seed)
    history = torch.randint(COUNT, (rows, 3), generator=random)
    history[::2, 0] = PAD
    target = (history[:, -1] + STRIDE) % COUNT
    return {"history": history, "target": target.index_fill(0, torch.arange(0, rows, 8), 1)}


ROWS = {"train": planted(384, 0), "valid": planted(48, 1)}
HELD_OUT = planted(64, 2)
HISTORIES = [[CATALOGUE.ids[item] for item in row if item != PAD] for row in HELD_OUT["history"].tolist()]

QUICK = {"epochs": 4, "batch_size": 32, "learning_rate": 0.01, "ramp_steps": 2, "patience": 4}
BRIEF = QUICK | {"epochs": 1, "learning_rate": 1e-4}
SCORER = {"model": {"width": 16, "dropout": 0.1}, "schedule": QUICK | {"epochs": 10}}
BACKBONE = {"scratch": {"width": 32, "layers": 1, "heads": 2}, "dropout": 0.05}
TITLED = {"model": BACKBONE, "warmup": QUICK | {"epochs": 6}}
LATENT = merged(TITLED, {"model": {"reasoning_steps": 2}, "rl": BRIEF | {"paths": 3}})
CODED = {
    "model": BACKBONE,
    "quantiser": {"levels": 2, "codes": 8, "latent": 16, "hidden": [32]},
    "quantisation": {"epochs": 1, "batch_size": 24},
    "generation": QUICK | {"epochs": 20, "patience": 20, "learning_rate": 0.005},
}
SETTINGS = {
    "popularity": {},
    "transitions": {},
    "gru4rec": SCORER,
    "caser": SCORER,
    "sasrec": SCORER,
    "tiger": CODED,
    "letter": CODED | {"sasrec": SCORER, "loss": {"clusters": 2}},
    "setrec": {"model": BACKBONE, "sets": {"hidden": [32]}, "schedule": QUICK, "sasrec": SCORER},
    "d3": TITLED | {"joint": BRIEF, "sasrec": SCORER},
    "latentr3": LATENT,
    "latenttts": LATENT,
    "vrec": LATENT | {"pretrain": BRIEF, "joint": QUICK | {"learning_rate": 0.003}, "sasrec": SCORER},
    "evidence": {"schedule": QUICK},
    "fusion": {
        "evidence": {"schedule": QUICK},
        "model": BACKBONE | {"reasoning_steps": 2},
        "rerank": QUICK | {"epochs": 1, "depth": 6, "final_shares": [1]},
    },
    "last_item": {"schedule": QUICK},
}
CASES = {name: (name, settings) for name, settings in SETTINGS.items()} | {
    f"{name}, sampled": (name, merged(SCORER, {"loss": {"kind": "sampled"}, "schedule": {"epochs": 10}}))
    for name in ("gru4rec", "caser", "sasrec")
}
every_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("methods")
    guide = (Path(__file__).parents[2] / "docs/adding.md").read_text("utf-8")
    (folder / "last_item.py").write_text(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[0])
    workers = Workers(1, folder)

    def outputs(name, settings, rows=ROWS):
        found = workers.pools[0].submit(outputs_of, name, settings, CATALOGUE, rows, str(folder)).result(300)
        return as_tensors(found)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vrec.methods, "__path__", [*vrec.methods.__path__, str(folder)])
        yield outputs
    workers.close()


@pytest.fixture(scope="module")
def trained(train):
    return cache(lambda case: train(*CASES[case]))


def as_tensors(outputs):
    return {stage: {k: torch.from_numpy(v) for k, v in output.items()} for stage, output in outputs.items()}


def recall_at_3(model):
    """Popularity scores about 0.25."""
    targets = [CATALOGUE.ids[target] for target in HELD_OUT["target"]]
    return sum(target in items for target, items in zip(targets, ranked(model, 3), strict=True)) / len(
        targets
    )


def opened(name, settings, outputs):
    settings = find_method(name)(**settings).model_dump(mode="json")
    card = export.Card(
        method=name, settings=settings, facts=Facts(False), protocol=PROTOCOL, run_id="", labels=[]
    )
    inputs, ranker = tiny.inputs(CATALOGUE, **ROWS, **outputs), card.ranker()
    return Model(ranker.recommender(inputs, outputs[ranker.name]), CATALOGUE, PROTOCOL, "cpu"), card, inputs


def ranked(model, k=5, **options):
    return [[item.id for item in items] for items in model.recommend(HISTORIES, k, **options)]


def test_no_method_is_left_out(train):
    assert sorted(SETTINGS) == method_names()


@every_case
def test_it_learns_a_planted_pattern(trained, case):
    model = opened(*CASES[case], trained(case))[0]
    if case == "popularity":
        assert ranked(model, 1) == [["id-1"]] * len(HISTORIES)
    else:
        assert recall_at_3(model) > 0.7


@every_case
def test_a_seed_decides_every_stage(train, trained, case):
    torch.testing.assert_close(train(*CASES[case]), trained(case), rtol=0, atol=0)


@every_case
@pytest.mark.parametrize("exclude_seen", [False, True])
def test_it_returns_k_distinct_items_and_titles_and_can_exclude_seen_ones(trained, case, exclude_seen):
    model = opened(*CASES[case], trained(case))[0]
    for k in (1, 10, 21):
        for history, items in zip(HISTORIES, ranked(model, k, exclude_seen=exclude_seen), strict=True):
            assert len(set(items) & set(CATALOGUE.ids)) == len(items) == k
            assert not (exclude_seen and set(items) & set(history))
    histories, recommender = HELD_OUT["history"], model._recommender
    first = recommender.rank(histories, 10, excluded=histories if exclude_seen else None).title_items
    assert all(len({TITLES[item] for item in row if item != PAD}) == 10 for row in first.tolist())


@every_case
def test_an_export_ranks_as_the_trained_model(trained, case, tmp_path):
    model, card, inputs = opened(*CASES[case], trained(case))
    export.save(tmp_path, card, inputs)
    assert vrec.load(tmp_path, "cpu").recommend(HISTORIES) == model.recommend(HISTORIES)


def test_the_reranker_learns_what_a_weak_prior_misses(train):
    """The item before the last decides the target."""
    parts = {"train": planted(1000, 0), "valid": planted(200, 1), "held out": planted(200, 2)}
    for rows in parts.values():
        rows["history"] = 6 + 12 * (rows["history"][:, 1:] >= 12)
        rows["target"] = (rows["history"][:, 0] == 6).long()
    held_out = parts.pop("held out")
    settings = {
        "evidence": {"shortlist": {"size": 4}, "width": 1, "schedule": BRIEF},
        "model": BACKBONE | {"reasoning_steps": 1},
        "rerank": QUICK | {"learning_rate": 0.003, "weight": 1},
    }
    outputs = train("fusion", settings, parts)

    def accuracy(name, settings, outputs):
        first = opened(name, settings, outputs)[0]._recommender.rank(held_out["history"], 1).items[:, 0]
        return (first == held_out["target"]).float().mean()

    assert accuracy("fusion", settings, outputs) > 0.95
    assert accuracy("evidence", settings["evidence"], outputs) < 0.8
    unweighted = opened("fusion", settings, outputs | {"weight": {"weight": torch.tensor(0)}})[0]
    alone = opened("evidence", settings["evidence"], outputs)[0]
    assert unweighted.recommend(HISTORIES) == alone.recommend(HISTORIES)
    assert opened("fusion", settings, outputs)[0].explain(HISTORIES[0])
    assert not unweighted.explain(HISTORIES[0])


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    workers = Workers(2, tmp_path_factory.mktemp("two"))
    yield workers
    workers.close()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gru4rec, sampled", "caser", "letter", "setrec", "latentr3", "fusion"])
def test_it_learns_on_two_workers_with_sharded_bf16_weights(two_workers, tmp_path, case):
    arguments = *CASES[case], CATALOGUE, ROWS, str(tmp_path)
    futures = [
        pool.submit(outputs_of, *arguments, zero_stage=3, precision="bf16") for pool in two_workers.pools
    ]
    found = [future.result(600) for future in futures]
    assert recall_at_3(opened(*CASES[case], as_tensors(found[0]))[0]) > 0.7


@pytest.mark.parametrize("name", ["tiger", "setrec"])
def test_a_pretrained_backbone_takes_new_tokens_and_is_exported(train, saved_backbone, tmp_path, name):
    stage = "generation" if name == "tiger" else "schedule"
    settings = merged(SETTINGS[name], {"model": {"backbone": saved_backbone}, stage: {"epochs": 1}})
    settings = merged(settings, {"quantiser": {"levels": 5, "codes": 24}} if name == "tiger" else {})
    model, card, inputs = opened(name, settings, train(name, settings))
    export.save(tmp_path, card, inputs)
    assert vrec.load(tmp_path, "cpu").recommend(HISTORIES) == model.recommend(HISTORIES)


@pytest.mark.parametrize(
    "name", ["popularity", "transitions", "letter", "setrec", "d3", "vrec", "evidence", "fusion"]
)
def test_nothing_is_fitted_on_validation_targets(train, name):
    """With one epoch there is nothing to select. Test rows are never on offer to a stage."""
    one_epoch = {key: {"epochs": 1} for key, section in SETTINGS[name].items() if "epochs" in section}
    one_epoch |= {"sasrec": {"schedule": {"epochs": 1}}} if "sasrec" in SETTINGS[name] else {}
    one_epoch |= {"evidence": {"schedule": {"epochs": 1}}} if "evidence" in SETTINGS[name] else {}
    settings, other = (
        merged(SETTINGS[name], one_epoch),
        ROWS["valid"] | {"target": ROWS["valid"]["target"] * 0},
    )
    before, after = train(name, settings), train(name, settings, ROWS | {"valid": other})
    for outputs in (before, after):
        outputs.get("collect", {}).pop("valid/positive", None)
        for stage in ("features", "leaders"):  # they keep the validation rows that have a hit
            outputs[stage] = {k: v for k, v in outputs.get(stage, {}).items() if k.startswith("train/")}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert ranked(opened(name, settings, after)[0]) == ranked(opened(name, settings, before)[0])
