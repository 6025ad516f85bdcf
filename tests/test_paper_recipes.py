"""Every `paper/` recipe and the `overall` study, through all their stages, with a tiny backbone on a CPU.

The recipes run as the variants of one study, so that they share Ray, training workers and stages. Precision,
ZeRO stage and all other settings that are not overridden below remain those of the recipe.
"""

import math
from pathlib import Path

import polars as pl
import pytest
import ray
import yaml

import vrec_platform as vp
from vrec_platform.overrides import flattened
from vrec_platform.recipe import read_recipe

pytestmark = pytest.mark.slow

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
RECIPES = sorted(f"paper/{path.stem}" for path in (EXPERIMENTS / "recipes/paper").glob("*.yaml"))
OVERALL_VARIANTS = list(yaml.safe_load((EXPERIMENTS / "studies/overall.yaml").read_text())["variants"])

EVALUATION_ROW_COUNT = 8
HARDWARE_OVERRIDES = {"train.workers": 1, "train.device": "cpu", "train.threads": 1}
DATA_OVERRIDES = {
    "data.path": "demo",
    "data.max_train_rows": 64,
    "data.max_eval_rows": EVALUATION_ROW_COUNT,
    # The files and filters of the paper's datasets do not apply to the demo data.
    **{
        f"data.{key}": None
        for key in (
            "items",
            "since",
            "until",
            "min_items",
            "min_rating",
            "min_item_events",
            "max_title_words",
        )
    },
    "data.min_user_events": 1,
}
EPOCH_OVERRIDES = {
    f"{section}.epochs": 1
    for section in (
        "schedule",
        "sasrec.schedule",
        "quantisation",
        "generation",
        "warmup",
        "pretrain",
        "joint",
    )
}
# A quantiser epoch is at least 50 optimizer steps whatever the catalogue's size, and bf16 is slow on a CPU.
QUANTISER_OVERRIDES = {"quantiser.hidden": [32], "quantisation.batch_size": 64}

TRAINING_STAGES = {
    "gru4rec": {"gru4rec"},
    "caser": {"caser"},
    "sasrec": {"sasrec"},
    "tiger": {"quantiser", "generation"},
    "letter": {"sasrec", "quantiser", "generation"},
    "setrec": {"sasrec", "sets"},
    "d3": {"sasrec", "warmup"},
    "latentr3": {"warmup", "rl"},
    "latenttts": {"warmup", "rl"},
    "vrec": {"sasrec", "warmup", "rl", "pretrain", "joint"},
}


@pytest.fixture(scope="module")
def overrides(tmp_path_factory, saved_backbone):
    """Select a new store, and return the overrides of both studies."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VREC_STORAGE", str(tmp_path_factory.mktemp("paper_store")))
        size_overrides = DATA_OVERRIDES | EPOCH_OVERRIDES | QUANTISER_OVERRIDES
        yield HARDWARE_OVERRIDES | size_overrides | {"model.backbone": saved_backbone, "concurrency": 1}
    ray.shutdown()


def get_disabled_stages(recipe):
    """Return the recipe's `epochs: 0` settings, which `EPOCH_OVERRIDES` must not replace."""
    settings = flattened(read_recipe(recipe))
    return {key: 0 for key in EPOCH_OVERRIDES if str(settings.get(key)) == "0"}


@pytest.fixture(scope="module")
def recipe_runs(overrides):
    variants = {recipe: {"recipe": recipe} | get_disabled_stages(recipe) for recipe in RECIPES}
    variants["paper/vrec"] |= {"evaluation.diagnostics": True, "evaluation.thoughts": True}
    # The study's own recipe has no `train` section, which would replace those of the variants.
    result = vp.run_study({"name": "paper", "recipe": "vrec", "variants": variants}, overrides)
    return {entry.trial.variant: entry.run for entry in result.trials}


@pytest.fixture(scope="module")
def overall_result(overrides):
    disabled_stages = {f"variants.D3.{key}": value for key, value in get_disabled_stages("paper/d3").items()}
    return vp.run_study("overall", overrides | disabled_stages | {"seeds": [0]})


def assert_trained_and_evaluated(run, expected_stages):
    assert run.status == "finished", run.error
    trained_stages = {key.partition("/")[0] for key in run.metrics if key.endswith("/train/gradient_norm")}
    assert trained_stages == expected_stages
    for stage in expected_stages:
        assert 0 < run.metrics[f"{stage}/train/gradient_norm"] < math.inf, stage
    predictions = pl.read_parquet(vp.Registry().client.download_artifacts(run.id, "test_predictions.parquet"))
    assert predictions["items"].list.n_unique().to_list() == [10] * EVALUATION_ROW_COUNT
    assert predictions["scores"].explode().is_finite().all()


@pytest.mark.parametrize("recipe", RECIPES)
def test_paper_recipe_runs_all_stages(recipe_runs, recipe):
    run = recipe_runs[recipe]
    skipped_stages = {"rl"} if recipe == "paper/released" else set()
    assert_trained_and_evaluated(run, TRAINING_STAGES[run.params["method"]] - skipped_stages)
    for key, value in flattened(read_recipe(recipe)).items():
        if key.startswith("train.") and key not in HARDWARE_OVERRIDES:
            assert run.params[key] == str(value).lower(), key


def test_paper_vrec_runs_diagnostics(recipe_runs):
    run = recipe_runs["paper/vrec"]
    assert {"thoughts/homogeneity/last_step", "test/shuffled_thoughts/recall_at_10"} <= run.metrics.keys()


def test_overall_study_runs_and_reports_all_variants(overall_result):
    assert [entry.trial.variant for entry in overall_result.trials] == OVERALL_VARIANTS
    report = overall_result.report.read_text("utf-8")
    for entry in overall_result.trials:
        assert_trained_and_evaluated(entry.run, TRAINING_STAGES[entry.run.params["method"]])
        assert entry.trial.variant in report
