"""Study files, and the parts of a study that need no cluster."""

import itertools

import optuna
import pytest

from vrec.errors import VrecError
from vrec_platform import dry_study
from vrec_platform.config import Config
from vrec_platform.overrides import flattened
from vrec_platform.study.design import PACKAGED, Trial, read_study
from vrec_platform.study.search import Space


@pytest.fixture(autouse=True)
def _own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("VREC_STORAGE", str(tmp_path))


@pytest.mark.parametrize("file", sorted(PACKAGED.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_study_is_valid_at_the_papers_scale_and_can_run_small(file):
    design = read_study(file, ["recipe=paper/vrec", "data.path=somewhere"])
    trials = list(design.corners()) if design.settings.search else design.grid_trials()
    assert (
        len({str(Config.from_values(design.values(trial)).values()) for trial in trials}) == len(trials) > 1
    )
    small = "methods" if file.stem == "overall" else file.stem
    plans = dry_study(small, ["recipe=quickstart", "seeds=[0]"])
    assert plans
    assert not any(stored for stages in plans.values() for stored in stages.values())


def test_variants_grid_and_seeds_multiply():
    study = {"recipe": "quickstart", "variants": {"a": None, "b.c": {"loss.gamma": 0}}, "seeds": [3, 4]}
    design = read_study(study, ["grid.loss.beta=[0.1,0.10,1]", "joint.epochs=2"])
    trials = design.grid_trials()
    assert [(trial.seed, trial.variant, trial.params["loss.beta"]) for trial in trials] == list(
        itertools.product((3, 4), ("a", "b.c"), (0.1, 1))
    )
    last = Config.from_values(design.values(trials[-1]))
    assert (last.run.name, last.run.seed) == ("b.c, loss.beta=1.0, seed 4", 4)
    assert (last.method.loss.beta, last.method.loss.gamma, last.method.joint.epochs) == (1, 0, 2)


def test_a_variant_of_another_method_keeps_the_data_and_the_protocol():
    design = read_study(
        "overall",
        ["recipe=quickstart", "variants=[SASRec,VRec]", "joint.epochs=1", "evaluation.cutoffs=[10]"],
    )
    config = Config.from_values(design.values(design.grid_trials()[0]))
    assert (config.run.method, config.run.data.path, config.run.evaluation.cutoffs) == (
        "sasrec",
        "demo",
        (10,),
    )


def test_an_override_reaches_every_variant_whose_method_has_the_key():
    design = read_study("methods", ["data.path=demo", "model.scratch.width=32", "schedule.epochs=2"])
    configs = {trial.variant: Config.from_values(design.values(trial)) for trial in design.grid_trials()}
    assert configs["SASRec"].method.schedule.epochs == 2
    widths = {name: flattened(values).get("model.scratch.width") for name, values in design.variants.items()}
    assert widths["VRec"] == widths["D3"] == widths["TIGER"] == "32"
    assert widths["SASRec"] is None


def test_long_values_do_not_merge_trials():
    design = read_study(
        {"recipe": "quickstart", "grid": {"model.prompt.cue": ["?" * 300], "loss.beta": [0, 1]}}
    )
    assert len({Config.from_values(design.values(trial)).run.name for trial in design.grid_trials()}) == 2


def test_a_choice_is_checked_under_its_condition():
    penalty = {"choices": [0, 1], "when": {"model.softmax": ["vocabulary"]}}
    search = {"model.softmax": ["catalogue", "vocabulary"], "decoding.length_penalty": penalty}
    study = {"recipe": "quickstart", "trials": 2, "search": search}
    assert list(dry_study(study)) == ["2 trials of the search"]
    assert Space(read_study(study)).distributions["decoding.length_penalty"].choices == ("0.0", "1.0")


def test_width_is_searched_only_where_there_is_a_hidden_layer():
    space, study = (
        Space(read_study("search", ["search.pretrain.epochs={low: 1, high: 3}"])),
        optuna.create_study(sampler=optuna.samplers.RandomSampler(0)),
    )
    numbers = itertools.count()
    points = [
        Trial.model_validate_json(space.sample(numbers, study.ask())["trial"]).params for _ in range(20)
    ]
    assert {("verifier.width" in point, point["verifier.depth"] > 0) for point in points} == {
        (True, True),
        (False, False),
    }
    assert all(3e-5 <= point["joint.learning_rate"] <= 3e-4 for point in points)
    assert {point["pretrain.epochs"] for point in points} == {1, 2, 3}


@pytest.mark.parametrize(
    ("study", "override", "message"),
    [
        ("search", "metric=test/ndcg_at_10", "metric cannot be"),
        ("search", "metric=valid/ndcg_at_7", "needs 7 among evaluation.cutoffs"),
        ("search", "search.loss.betta=[1]", r"Did you mean loss\.beta"),
        ("search", "search.loss.beta={low: -1, high: 1}", r"loss\.beta cannot be -1"),
        ("search", "search.loss.beta={low: 0, high: 1, log: true}", "above 0 on a log scale"),
        ("search", "grid.seed=[1]", "either `search`, or `grid`"),
        ("search", "loss.beta=1", r"write search\.loss\.beta=\[VALUE\]"),
        ("steps", "grid.model.reasoning_steps=[1,-2]", "reasoning_steps cannot be '-2'"),
        ("steps", "trials=4", "a grid runs all of its points"),
        ("steps", "variants=[Other]", "Choose from: With verifiers"),
        ("steps", "unshared=[training]", "unshared: there is no stage 'training'"),
        ("stepz", "seeds=[0]", "one of these studies: ablations"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(study, override, message):
    with pytest.raises(VrecError, match=message):
        dry_study(study, ["recipe=quickstart", override])
