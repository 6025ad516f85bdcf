"""The registry, comparisons, and runs that build on runs, through Python and one embedded Ray."""

import dataclasses
import json
import os
import urllib.request

import numpy as np
import polars as pl
import pytest
import ray

import vrec_platform as api
from tests.servers import free_port, serving
from tests.vrec_platform.commands import SMALL, vrec
from vrec.data.demo import SHELVES
from vrec.errors import SettingError
from vrec_platform.store import Store

WITHOUT_EXTRAS = ["evaluation.diagnostics=false", "evaluation.thoughts=false", "train.threads=1"]
YARDSTICK = ["data.path=demo", "data.max_train_rows=1500", "data.max_eval_rows=203", *WITHOUT_EXTRAS]
VREC = [*SMALL, *WITHOUT_EXTRAS, "verifier.aspects=[category]", "warmup.epochs=1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VREC_STORAGE", str(folder / ".vrec"))
        yield folder
    ray.shutdown()


@pytest.fixture(scope="module")
def runs(folder):
    made = {
        name: api.run(name, [*YARDSTICK, "experiment=it's counts"]) for name in ("popularity", "transitions")
    }
    for seed in (0, 1):
        made[seed] = api.run("quickstart", [*VREC, f"seed={seed}", "name='[b]vrec'"])
    return made


def test_runs_are_found_by_id_prefix_name_alias_and_metric(runs):
    registry, wanted = api.Registry(), runs["transitions"].run_id
    registry.set_alias("champion", runs[0].run_id)
    registry.set_alias("champion", "transitions")
    assert {registry.get(reference).id for reference in (wanted, wanted[:8], "transitions", "champion")} == {
        wanted
    }
    assert registry.get(runs[0].run_id).aliases == ()
    assert [run.name for run in registry.runs("it's counts")] == ["transitions", "popularity"]
    assert registry.best(experiment="it's counts").id == wanted
    assert registry.best(experiment="it's counts", lowest=True).name == "popularity"
    with pytest.raises(SettingError, match="could mean 2 runs"):
        registry.get("[b]vrec")
    with pytest.raises(SettingError, match="No run has"):
        registry.get("x' or '1'='1")


def test_lineage_leads_from_the_predictions_to_the_data(runs, folder):
    stages = runs[0].run.stages
    assert stages["evaluate_test"].inputs["joint"] == stages["joint"].files["output"]
    assert stages["joint"].inputs["train"] == stages["prepare"].files["train"]
    assert vrec(folder, "runs", "show", runs[0].run_id)["stages"]["joint"]["key"] == stages["joint"].key
    assert runs[0].run_id in [run["run_id"] for run in vrec(folder, "runs", "list")]


def test_a_comparison_pools_seeds_and_pairs_rows(runs, folder):
    ids = [result.run_id for result in runs.values()]
    comparison = api.compare(*ids, metrics=["recall_at_5"])
    recalls = [result.metrics["test/recall_at_5"] for result in runs.values()]
    pooled = comparison.groups[2].estimates["recall_at_5"]
    assert (comparison.unit, [len(group.run_ids) for group in comparison.groups]) == ("user", [1, 1, 2])
    assert (pooled.value, pooled.spread) == pytest.approx((np.mean(recalls[2:]), np.std(recalls[2:], ddof=1)))
    counts = comparison.differences[0]
    assert counts.change.value == pytest.approx(recalls[1] - recalls[0])
    assert 0 < counts.change.low < counts.change.value < counts.change.high
    assert counts.p_holm == pytest.approx(2 * counts.p)
    assert vrec(folder, "compare", *ids, "--metric", "recall_at_5") == dataclasses.asdict(comparison)


def test_a_rerun_is_a_new_run_with_no_difference(runs):
    again = api.rerun(runs[1].run_id)
    assert again.run_id != runs[1].run_id
    assert all(link.reused for link in again.run.stages.values())
    differences = api.compare(runs[1].run_id, again.run_id).differences
    assert [(d.change.low, d.change.high, d.p) for d in differences] == [(0, 0, 1)] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.max_eval_rows=50", r"data\.max_eval_rows \(203 and 50\)"),
        ("evaluation.cutoffs=[10,20]", r"evaluation\.cutoffs"),
        ("evaluation.test=false", "was not scored on it"),
    ],
)
def test_other_data_or_another_protocol_is_refused_by_name(runs, change, message):
    other = api.evaluate(runs["transitions"].run_id, [change])
    with pytest.raises(SettingError, match=message):
        api.compare(runs["popularity"].run_id, other.run_id)


def test_without_users_the_comparison_is_by_row_and_says_so(folder):
    (folder / "rows/info").mkdir(parents=True)
    (folder / "rows/info/a.txt").write_text("A\t0\nB\t1\nC\t2\n")
    for split in ("train", "valid", "test"):
        (folder / "rows" / split).mkdir()
        (folder / "rows" / split / "a.csv").write_text("history_item_id,item_id\n[0],1\n[1],2\n[2],0\n")
    made = [api.run(name, {"data.path": folder / "rows"}) for name in ("popularity", "transitions")]
    assert (
        "by row, because the data names no users" in api.compare(*(result.run_id for result in made)).method
    )
    assert pl.read_parquet(made[0].predictions)["items"].to_list() == [["0", "1", "2"]] * 3

    (folder / "rows/test/a.csv").write_text("history_item_id,item_id\n[0],2\n")
    with pytest.raises(SettingError, match="files have changed"):
        api.rerun(made[0].run_id)
    assert len(pl.read_parquet(api.run("popularity", {"data.path": folder / "rows"}).predictions)) == 1


def test_evaluate_uses_the_trained_weights_and_trains_nothing(runs):
    trained = runs[0]
    assert api.evaluate(trained.run_id).predictions == trained.predictions
    for change in ("model.reasoning_steps=0", "model.reasoning_steps=5", "decoding.item_score=title"):
        result = api.evaluate(trained.run_id, [change])
        assert [name for name, link in result.run.stages.items() if not link.reused] == [
            "evaluate_valid",
            "evaluate_test",
        ]
        assert result.run.stages["joint"].files == trained.run.stages["joint"].files
        assert result.predictions != trained.predictions
    assert api.rerun(result.run_id).predictions == result.predictions
    with pytest.raises(SettingError, match=r"loss\.beta cannot change without training"):
        api.evaluate(trained.run_id, ["loss.beta=1"])


def test_init_from_starts_at_another_runs_weights(runs):
    still = ["warmup.epochs=0", "pretrain.epochs=0", "joint.learning_rate=1e-12", "seed=5"]
    result = api.run("quickstart", [*VREC, *still, f"init_from={runs[0].run_id[:8]}"])
    ours, theirs = (Store().tensors(run.stages["joint"].files["output"]) for run in (result.run, runs[0].run))
    assert max(float((ours[name] - theirs[name]).abs().max()) for name in theirs) < 1e-6
    assert result.run.params["init_from"] == runs[0].run_id
    for source, change, message in (
        (runs[0], "model.scratch.width=16", r"model\.scratch differs"),
        (runs["popularity"], "seed=0", "trained no weights"),
    ):
        with pytest.raises(SettingError, match=message):
            api.run("quickstart", [*VREC, change, f"init_from={source.run_id}"])


@pytest.mark.parametrize("which", ["transitions", 0])
def test_a_run_and_its_export_rank_exactly_as_the_evaluation_did(runs, folder, which):
    result, predictions = runs[which], pl.read_parquet(runs[which].predictions)
    exported = api.export(result.run_id, folder / f"export {which}")
    for model in (api.load(result.run_id), api.load(str(exported.folder))):
        lists = model.recommend(predictions["history"].to_list())
        assert [[item.id for item in items] for items in lists] == predictions["items"].to_list()
        assert [[item.score for item in items] for items in lists] == predictions["scores"].to_list()
    with pytest.raises(SettingError, match="not an empty folder"):
        api.export(result.run_id, exported.folder)


def test_the_command_line_recommends_and_explains(runs, folder):
    row = pl.read_parquet(runs[0].predictions).row(0, named=True)
    answer = vrec(folder, "recommend", runs[0].run_id, "--history", *row["history"], "-k", 3, "--explain")
    assert [item["id"] for item in answer["items"]] == row["items"][:3]
    assert [len(step) for step in answer["steps"]] == [1, 1]
    assert answer["steps"][0][0]["group"][0] in SHELVES


@pytest.mark.slow
def test_mlflow_serves_a_registered_model_over_http(runs, folder):
    exported, port = api.export(runs[0].run_id, folder / "served", register="best"), free_port()
    assert exported.model_uri == "models:/best/1"
    predictions = pl.read_parquet(runs[0].predictions)[:4]
    histories = [{"history": history} for history in predictions["history"].to_list()]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps({"dataframe_records": histories, "params": {"k": 5}}).encode(),
        {"Content-Type": "application/json"},
    )
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        exported.model_uri,
        "--env-manager",
        "local",
        "--port",
        port,
    ]
    with serving(folder, port, *command, MLFLOW_TRACKING_URI=api.Registry().uri):
        answers = json.load(urllib.request.urlopen(request, timeout=120))["predictions"]
    assert [[item["id"] for item in answer["items"]] for answer in answers] == predictions["items"].list.head(
        5
    ).to_list()


def test_the_doctor_checks_everything_and_names_what_fails(runs, monkeypatch):
    findings = api.doctor()
    assert [finding.subject.split()[0] for finding in findings if finding.ok] == [
        "versions",
        "tracking",
        "storage",
        "cluster",
        "node",
    ]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    assert [finding.subject for finding in api.doctor() if not finding.ok] == ["tracking"]


def test_cleaning_frees_only_what_deleted_runs_alone_need(runs, folder, monkeypatch):
    store, doomed = Store(), api.run("quickstart", [*VREC, "loss.beta=0.123"])
    old, new = (f"blobs/.{digit * 32}.partial" for digit in "01")
    for name in (old, new, "checkpoints/best.pt", "runs/notes.json"):
        store.write(name, b"left by a crash, or the user's own")
    for file in [*(folder / ".vrec").glob("*/[!.]*"), folder / ".vrec" / old]:
        os.utime(file, (0, 0))
    assert api.clean(dry_run=True).files == [old]

    child = api.evaluate(doomed.run_id)
    with pytest.raises(SettingError, match=f"{child.run_id} uses its weights"):
        api.Registry().delete(doomed.run_id)
    api.Registry().delete(doomed.run_id, child.run_id)
    with monkeypatch.context() as patch:  # someone else's MLflow knows none of these runs
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/other.db")
        assert api.clean().files == [old]
    freed = api.clean().files
    assert sorted(name.split("-")[0] for name in freed if name.startswith("stages")) == [
        "stages/evaluate_test",
        "stages/evaluate_valid",
        "stages/joint",
    ]
    assert not store.exists(f"blobs/{doomed.run.stages['joint'].files['output']}")
    for run in api.Registry().runs():
        assert all(
            store.exists(f"blobs/{blob}") for link in run.stages.values() for blob in link.files.values()
        )
    assert api.clean().files == []
