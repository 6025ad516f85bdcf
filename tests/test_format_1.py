"""Backward compatibility with the store, runs and exports that version 0.1.0 wrote.

These tests use only the documented API, so that they detect a rename that breaks stored data.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
import ray

import vrec
import vrec_platform as vp
from tests.vrec_platform.commands import vrec as run_command

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/format_1"
with tarfile.open(FIXTURE_DIRECTORY / "expected.tar.xz") as expected_archive:
    EXPECTED = json.load(expected_archive.extractfile("expected.json"))
RUNS = EXPECTED["runs"]
PATH_COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "params": "value"}
SCORE_TOLERANCE = {"abs": 1e-4, "rel": 2e-5}

every_run = pytest.mark.parametrize("name", RUNS)


def replace_root(root):
    """Point the absolute paths of the unpacked fixtures at `root`."""
    with closing(sqlite3.connect(root / "store/mlflow.db")) as database, database:
        for table, column in PATH_COLUMNS.items():
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, (EXPECTED["root"], str(root)))
    for path in root.glob("store/artifacts/*/artifacts/config.yaml"):
        path.write_text(path.read_text("utf-8").replace(EXPECTED["root"], str(root)), "utf-8")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("format_1")
    for path in FIXTURE_DIRECTORY.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(root, filter="data")
    replace_root(root)
    # Without their manifests, evaluation stages are recomputed even if their cache keys are unchanged.
    for manifest in root.glob("store/stages/evaluate_*"):
        manifest.unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VREC_STORAGE", str(root / "store"))
        yield root
    ray.shutdown()
    assert not Path(EXPECTED["root"]).exists(), "A test wrote to the fixtures' original location."


def assert_same_ranking(items, scores, expected_items, expected_scores):
    """Items may change position only with items whose expected scores differ by rounding, but do differ."""
    assert scores == pytest.approx(expected_scores, **SCORE_TOLERANCE)
    assert len(set(items)) == len(items)
    expected_score_by_item = dict(zip(expected_items, expected_scores, strict=True))
    for item, expected_item, expected_score in zip(items, expected_items, expected_scores, strict=True):
        if item != expected_item:
            # An item outside the expected list can only replace the last one.
            item_score = expected_score_by_item.get(item, expected_scores[-1])
            assert item_score == pytest.approx(expected_score, **SCORE_TOLERANCE), (items, expected_items)
            assert item_score != expected_score, (items, expected_items)


def assert_expected_model(model, name):
    recommendations = model.recommend(EXPECTED["histories"])
    for items, expected_items in zip(recommendations, RUNS[name]["recommendations"], strict=True):
        assert_same_ranking(
            [(item.id, item.title) for item in items],
            [item.score for item in items],
            [(item["id"], item["title"]) for item in expected_items],
            [item["score"] for item in expected_items],
        )
    steps = model.explain(EXPECTED["histories"][0])
    for step, expected_step in zip(steps, RUNS[name]["explanation"], strict=True):
        for verifier, expected in zip(step, expected_step, strict=True):
            assert list(verifier.group) == expected["group"]
            for field in ("probability", "confidence", "weight"):
                assert getattr(verifier, field) == pytest.approx(expected[field], abs=1e-4)


@every_run
def test_stored_export_ranks_as_recorded(root, name):
    assert_expected_model(vrec.load(root / "exports" / name, device="cpu"), name)


@every_run
def test_stored_run_ranks_as_recorded(root, name):
    assert_expected_model(vp.load(RUNS[name]["run_id"], device="cpu"), name)


@every_run
def test_new_export_of_stored_run_ranks_as_recorded(root, name, tmp_path):
    vp.export(RUNS[name]["run_id"], tmp_path / "model")
    assert_expected_model(vrec.load(tmp_path / "model", device="cpu"), name)


def test_mlflow_loads_stored_export(root):
    import mlflow.pyfunc
    import pandas as pd

    model = mlflow.pyfunc.load_model(str(root / "exports/sasrec"))
    response = pd.DataFrame(model.predict(pd.DataFrame({"history": EXPECTED["histories"]}), {"k": 1}))
    assert [items[0]["id"] for items in response["items"]] == [
        items[0]["id"] for items in RUNS["sasrec"]["recommendations"]
    ]


def test_runs_list_returns_study_trials(root):
    trials = run_command(root, "runs", "list", "--study", EXPECTED["study_id"])
    expected_ids = {run["run_id"] for name, run in RUNS.items() if name != "vrec-evaluated"}
    assert {trial["run_id"] for trial in trials} == expected_ids
    assert {trial["status"] for trial in trials} == {"finished"}


def test_runs_show_returns_stored_stages_and_metrics(root):
    run, expected = run_command(root, "runs", "show", "champion"), RUNS["vrec"]
    assert run["run_id"] == expected["run_id"]
    assert list(run["stages"]) == expected["stages"]
    assert {key: run["metrics"][key] for key in expected["metrics"]} == expected["metrics"]


def test_registry_finds_stored_runs(root):
    registry = vp.Registry()
    assert {run.id for run in registry.runs()} >= {EXPECTED["study_id"], RUNS["vrec-evaluated"]["run_id"]}
    assert registry.get("every-method").status == "finished"
    assert registry.best(study=EXPECTED["study_id"]).id == EXPECTED["best_run_id"]


def test_compare_of_stored_study_matches_recorded_differences(root):
    differences = run_command(root, "compare", EXPECTED["study_id"])["differences"]
    for difference, expected in zip(differences, EXPECTED["comparison"]["differences"], strict=True):
        assert (difference["name"], difference["metric"]) == (expected["name"], expected["metric"])
        assert difference["change"]["value"] == pytest.approx(expected["change"]["value"])
        assert difference["p"] == pytest.approx(expected["p"])


@pytest.mark.parametrize(
    "name", [name if name == "vrec" else pytest.param(name, marks=pytest.mark.slow) for name in RUNS]
)
def test_evaluate_of_stored_run_reproduces_predictions(root, name):
    run_id = RUNS[name]["run_id"]
    overrides = {"evaluation.diagnostics": False, "evaluation.thoughts": False}
    result = vp.evaluate(run_id, overrides)
    rows = pl.read_parquet(result.predictions).to_dicts()
    for row, expected in zip(rows, RUNS[name]["predictions"], strict=True):
        assert (row["user"], row["target"]) == (expected["user"], expected["target"])
        assert_same_ranking(row["items"], row["scores"], expected["items"], expected["scores"])
    assert result.metrics["test/recall_at_10"] == pytest.approx(RUNS[name]["metrics"]["test/recall_at_10"])
    vp.compare(run_id, result.run_id)  # Raises if the present code considers the data or protocol different.
