"""Real studies from the command line: Ray Tune, Optuna, Ray Train, DeepSpeed and MLflow."""

import csv
import json
import re
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.vrec_platform import logical_gpus
from tests.vrec_platform.commands import SMALL, Command, vrec
from vrec.methods import method_names
from vrec_platform.registry import Registry

SMALLER = [
    *SMALL,
    "data.max_train_rows=600",
    "data.max_eval_rows=100",
    "warmup.epochs=1",
    "verifier.aspects=[category]",
]
NAME = "<script>=a & $b_\\c$"
SLOW_CHECKPOINTS = """
def _write_slowly(self, name, contents, write=Storage.write):
    import time

    if name.startswith("checkpoints/joint-"):
        Path(os.environ["VREC_TEST_DIRECTORY"], "checkpoint_started").touch()
        time.sleep(90)
    write(self, name, contents)

Storage.write = _write_slowly
"""
WARMUP_BARRIER = """
def _run_task(task, rank, mailbox, run_task=_run_task):
    from pathlib import Path

    if task.job.stage.name == "warmup":
        directory, deadline = Path(os.environ["VREC_TEST_DIRECTORY"]), time.monotonic() + 300
        (directory / f"warmup_{task.job.stage.seed}").touch()
        while len(list(directory.glob("warmup_*"))) < 2:
            assert time.monotonic() < deadline, "the other warm-up never started"
            time.sleep(0.2)
    return run_task(task, rank, mailbox)
"""


def write(folder, **study):
    (folder / "study.yaml").write_text(yaml.safe_dump({"recipe": "quickstart"} | study, sort_keys=False))
    return ["study", "study.yaml", *SMALLER]


def registry(folder):
    return Registry(f"sqlite:///{folder}/.vrec/mlflow.db")


def get_checkpoint_keys(directory):
    return {path.name.split("-")[1] for path in directory.glob(".vrec/checkpoints/joint-*")}


def get_title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()[:1])
    return ""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two trials start together and need the same early stages. One variant diverges."""
    folder = tmp_path_factory.mktemp("sweep")
    variants = {"plain": {}, "diverging": {"joint.learning_rate": 1e30}, NAME: {"loss.gamma": 0}}
    command = write(folder, variants=variants, grid={"loss.beta": [0.1, 1]}, show=["joint/rows_per_second"])
    return folder, command, vrec(folder, *command, "concurrency=2")


def test_trials_that_race_for_a_stage_compute_it_once(sweep):
    folder, _, result = sweep
    trials = registry(folder).runs(study=result["study_id"])
    computed = Counter(name for trial in trials for name, link in trial.stages.items() if not link.reused)
    assert [computed[name] for name in ("prepare", "warmup", "collect", "pretrain", "joint")] == [
        1,
        1,
        1,
        1,
        4,
    ]
    first, second = (registry(folder).client.get_run(trial["run_id"]).info for trial in result["trials"][:2])
    assert max(first.start_time, second.start_time) < min(first.end_time, second.end_time)


def test_a_failing_trial_is_recorded_and_the_rest_go_on(sweep):
    trials = sweep[2]["trials"]
    assert [trial["status"] for trial in trials] == ["finished"] * 2 + ["failed"] * 2 + ["finished"] * 2
    assert "Stage joint diverged" in trials[2]["error"]
    assert [trial["params"] for trial in trials[:2]] == [{"loss.beta": 0.1}, {"loss.beta": 1}]
    best = max(
        (trial for trial in trials if trial["metrics"]),
        key=lambda trial: trial["metrics"]["valid/ndcg_at_10"],
    )
    assert sweep[2]["best_run_id"] == best["run_id"]


def test_the_report_is_self_contained_and_keeps_names_as_text(sweep):
    folder, _, result = sweep
    report = Path(result["report"])
    page = report.read_text()
    assert "&lt;script&gt;=a &amp; $b_\\c$" in page
    assert "<script" not in page
    assert {source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/png;"}
    rows = list(csv.DictReader((report.parent / "test_results.csv").read_text("utf-8-sig").splitlines()))
    assert rows[3]["Configuration"] == f"{NAME}, loss.beta=1.0"
    assert float(rows[3]["ndcg_at_10"]) == pytest.approx(result["trials"][5]["metrics"]["test/ndcg_at_10"])
    logged = {artifact.path for artifact in registry(folder).client.list_artifacts(result["study_id"])}
    assert {"report.html", "test_differences.tex", "trials.csv", "along_loss.beta.png"} <= logged


def test_a_finished_study_runs_nothing_again(sweep):
    folder, command, result = sweep
    log = folder / f".vrec/logs/{result['study_id']}.log"
    before, again = log.read_text(), vrec(folder, *command, "variants=[plain]")
    assert (again["study_id"], again["trials"]) == (result["study_id"], result["trials"][:2])
    assert "Started a local Ray instance" in before
    assert "Ray" not in log.read_text().removeprefix(before)


@pytest.mark.slow
def test_a_trials_saved_config_gives_the_same_predictions_from_an_empty_store(sweep, tmp_path):
    folder, _, result = sweep
    trial = registry(folder).get(result["trials"][5]["run_id"])
    config = registry(folder).client.download_artifacts(trial.id, "config.yaml", str(tmp_path))
    again = vrec(tmp_path, "run", config)
    assert set(again["stages"].values()) == {"computed"}
    assert Path(again["predictions"]).name == trial.stages["evaluate_test"].files["predictions"]


@pytest.mark.slow
def test_pruned_and_killed_trials_free_their_gpu_and_only_the_best_is_scored_on_test(tmp_path, request):
    # There is one GPU, so a trial that kept it would block all the others.
    environment = logical_gpus.create_environment(tmp_path, 1, {"storage.py": SLOW_CHECKPOINTS})
    search = {"joint.learning_rate": {"low": 1e-6, "high": 3e-2, "log": True}}
    arguments = write(tmp_path, search=search, trials=6, seeds=[0, 1])
    arguments += ["joint.epochs=4", "joint.patience=4", "train.checkpoint_seconds=3600", "--json"]
    command = Command(tmp_path, *arguments, **environment)
    request.addfinalizer(command.kill)
    command.until(lambda: logical_gpus.read_tasks(tmp_path))
    (first_trial,) = [process for process in command.family() if "Trainable" in get_title(process)]
    first_trial.kill()

    result = command.json()
    assert not (tmp_path / "checkpoint_started").exists()
    assert all(task["gpu_ids"] for task in logical_gpus.read_tasks(tmp_path))
    searched = [trial for trial in result["trials"] if trial["seed"] == 0]
    assert [trial["number"] for trial in searched] == list(range(6))
    assert "Its process ended" in searched[0]["error"]
    assert {trial["status"] for trial in searched[1:]} == {"finished", "pruned"}
    for trial in searched:
        assert ("joint" in registry(tmp_path).get(trial["run_id"]).stages) == (trial["status"] == "finished")
    tested = [trial for trial in result["trials"] if "test/ndcg_at_10" in trial["metrics"]]
    best = max(searched, key=lambda trial: trial["metrics"].get("valid/ndcg_at_10", 0))
    assert [(trial["params"], trial["seed"]) for trial in tested] == [
        (best["params"], 0),
        (best["params"], 1),
    ]
    assert result["best_run_id"] == best["run_id"]
    assert len(list(tmp_path.glob(".vrec/stages/evaluate_test-*"))) == 2


@pytest.mark.slow
def test_blocked_trial_yields_its_gpu_and_trials_of_unequal_size_share_the_cluster(tmp_path):
    # Each warm-up waits for the other, which can start only on the GPU of the trial that is blocked.
    environment = logical_gpus.create_environment(tmp_path, 2, {"train/worker.py": WARMUP_BARRIER})
    variants = {
        "first": {},
        "same warm-up": {"loss.beta": 0.9},
        "both GPUs": {"recipe": "transitions", "train.workers": 2},
        "other warm-up": {"seed": 1},
    }
    command = Command(tmp_path, *write(tmp_path, variants=variants), "--json", **environment)
    result = command.json()
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 4
    assert "deferred until another trial finishes" in command.stderr
    runs = registry(tmp_path).runs(study=result["study_id"])
    computed = Counter(name for run in runs for name, link in run.stages.items() if not link.reused)
    assert (len(runs), computed["prepare"], computed["warmup"], computed["joint"]) == (4, 1, 2, 3)
    tasks = logical_gpus.read_tasks(tmp_path)
    trainer_ids = {task["pid"] for task in tasks if task["stage"] in ("warmup", "pretrain")}
    assert {task["pid"] for task in tasks if task["stage"] == "collect"} <= trainer_ids


@pytest.mark.slow
def test_a_killed_search_goes_on_and_can_be_extended(tmp_path):
    command = write(
        tmp_path, search={"loss.beta": {"low": 0, "high": 1}}, trials=4, pruning=None, concurrency=1
    )
    command += ["joint.epochs=6", "joint.patience=6", "train.checkpoint_seconds=0"]
    killed = Command(tmp_path, *command)
    killed.until(lambda: "finished" in killed.stderr).until(
        lambda: any(tmp_path.glob(".vrec/checkpoints/joint-*-00000000[1-9]*"))
    )
    killed.kill()
    broken, finished, study = registry(tmp_path).runs()
    assert [run.status for run in (study, finished, broken)] == ["interrupted", "finished", "interrupted"]
    ended = registry(tmp_path).client.get_run(finished.id).info.end_time

    # The broken trial began with every core, and must now share them.
    stopped = Command(tmp_path, *command, "concurrency=2")
    earlier_keys = get_checkpoint_keys(tmp_path)
    stopped.until(lambda: get_checkpoint_keys(tmp_path) - earlier_keys)
    stopped.process.send_signal(signal.SIGINT)
    assert stopped.wait().process.returncode == 130
    assert "Stopping once stage joint has written a checkpoint" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert registry(tmp_path).get(study.id).status == "interrupted"
    assert registry(tmp_path).client.get_run(finished.id).info.end_time == ended

    result = vrec(tmp_path, *command, "trials=5")
    assert result["study_id"] == study.id
    # Had it started afresh, the steps before the checkpoint would have been measured twice.
    steps = [point.step for point in registry(tmp_path).client.get_metric_history(broken.id, "joint/epoch")]
    assert steps.count(5) == 1
    assert [trial["run_id"] for trial in result["trials"][:2]] == [finished.id, broken.id]
    assert [(trial["number"], trial["status"]) for trial in result["trials"]] == [
        (n, "finished") for n in range(5)
    ]
    assert len({json.dumps(trial["params"]) for trial in result["trials"]}) == 5
    assert len(registry(tmp_path).runs()) == 6


@pytest.mark.slow
def test_every_method_goes_through_the_pipeline_and_shares_what_it_can(tmp_path):
    stages = ("schedule", "sasrec.schedule", "quantisation", "generation", "warmup", "pretrain", "joint")
    stages += ("rerank", "evidence.schedule")
    small = ["data.path=demo", "data.max_train_rows=256", "data.max_eval_rows=32", "model.scratch.width=16"]
    small += ["quantisation.batch_size=32", "quantiser.codes=16"]
    result = vrec(
        tmp_path, "study", "methods", "concurrency=1", *small, *(f"{stage}.epochs=1" for stage in stages)
    )
    runs = {trial["variant"]: registry(tmp_path).get(trial["run_id"]) for trial in result["trials"]}
    assert sorted(run.params["method"] for run in runs.values()) == method_names()
    assert {run.status for run in runs.values()} == {"finished"}
    assert len({runs[name].stages["sasrec"].key for name in ("SASRec", "LETTER", "D3", "VRec")}) == 1
    assert len({runs[name].stages["warmup"].key for name in ("LatentR3", "LatentTTS", "VRec")}) == 1
    assert runs["Evidence"].stages["ranker"].key == runs["Fusion"].stages["ranker"].key
    unguided = vrec(tmp_path, "evaluate", runs["D3"].id, "guidance.weight=0")
    assert Path(unguided["predictions"]).name != runs["D3"].stages["evaluate_test"].files["predictions"]
