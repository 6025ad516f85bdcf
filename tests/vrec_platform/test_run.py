"""One real run from the command line, through Ray Data, Ray Train, DeepSpeed and MLflow."""

import ipaddress
import select
import socket
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
import yaml
from mlflow import MlflowClient

from tests import tiny
from tests.vrec_platform.commands import SMALL, Command, vrec

RUN = ["run", "quickstart", *SMALL, "train.workers=2"]
STAGES = [
    "prepare",
    "tokens",
    "title_embeddings",
    "sasrec",
    "groups",
    "warmup",
    "collect",
    "pretrain",
    "joint",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a project 100%")


@pytest.fixture(scope="module")
def other_cluster():
    """A folder for Ray in which `ray start` seems to have noted a cluster, and that cluster's socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name, socket.create_server(("127.0.0.1", 0)) as server:
        Path(name, "ray").mkdir()
        Path(name, "ray/ray_current_cluster").write_text(f"127.0.0.1:{server.getsockname()[1]}")
        yield name, server


@pytest.fixture(scope="module")
def first(folder, other_cluster):
    """The finished command, with the addresses of every socket that its processes were seen to hold."""
    command = Command(folder, *RUN, "--json", RAY_TMPDIR=other_cluster[0])
    command.addresses = set()

    def note_sockets(process):
        for connection in process.net_connections():
            if connection.raddr or connection.status == psutil.CONN_LISTEN:
                command.addresses |= {
                    address.ip for address in (connection.laddr, connection.raddr) if address
                }

    return command.wait(note_sockets)


@pytest.fixture
def client(folder, first):
    return MlflowClient(f"sqlite:///{folder}/.vrec/mlflow.db".replace("%", "%25"))


def test_it_learns_from_histories(first):
    metrics = first.json()["metrics"]
    assert metrics["test/popularity/recall_at_10_change_high"] < 0
    assert metrics["test/shuffled_histories/recall_at_10_change_high"] < 0
    assert metrics["test/ndcg_at_10"] < metrics["test/recall_at_10"] <= metrics["test/title_recall_at_10"]
    assert metrics["valid/ndcg_at_10"] == pytest.approx(metrics["joint/best/ndcg_at_10"])


def test_predictions_hold_each_test_row_once_under_the_users_ids(first):
    catalogue, splits = tiny.demo(max_eval_rows=203)
    predictions, metrics = pl.read_parquet(first.json()["predictions"]), first.json()["metrics"]
    assert predictions["target"].to_list() == [catalogue.ids[item] for item in splits["test"]["target"]]
    assert all(len(set(items) & set(catalogue.ids)) == 10 for items in predictions["items"])
    ranks = [
        items.index(target) + 1 for target, items in predictions["target", "items"].rows() if target in items
    ]
    assert metrics["test/recall_at_10"] == pytest.approx(len(ranks) / 203)
    assert metrics["test/ndcg_at_10"] == pytest.approx((1 / np.log2(np.array(ranks) + 1)).sum() / 203)


def test_the_terminal_shows_stages_and_labelled_results_but_no_chatter(first):
    assert all(f"✓ {stage}" in first.stderr for stage in STAGES)
    for text in ("generated demo data", "a sample of 203 of 541 test rows", "catalogue softmax", "Recall@10"):
        assert text in first.stderr
    assert "training worker group" in Path(first.json()["log"]).read_text()
    assert not any(word in first.stderr for word in ("INFO", "WARNING", "Warning", "worker group"))


def test_it_uses_loopback_only(first):
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in first.addresses]
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []


def test_it_leaves_another_cluster_on_the_machine_alone(first, other_cluster):
    assert select.select([other_cluster[1]], [], [], 0)[0] == []


def test_mlflow_has_the_whole_record(first, client, folder, tmp_path):
    run_id = first.json()["run_id"]
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert (run.data.params["model.reasoning_steps"], run.data.params["train.precision"]) == ("2", "fp32")
    assert {"vrec.data", "vrec.code", "version.torch", "version.deepspeed"} <= run.data.tags.keys()
    assert first.json()["metrics"].items() <= run.data.metrics.items()
    terms = (
        "recommendation",
        "verifier",
        "negatives",
        "monotonicity",
        "entropy/step_2",
        "router_share/title",
    )
    assert {
        f"joint/train/{name}" for name in (*terms, "rows_per_second", "peak_memory_gib")
    } <= run.data.metrics.keys()
    assert [point.step for point in client.get_metric_history(run_id, "warmup/valid/ndcg_at_10")] == [
        47,
        94,
        141,
    ]
    artifacts = Path(client.download_artifacts(run_id, "", str(tmp_path)))
    assert yaml.safe_load((artifacts / "config.yaml").read_text())["train"]["workers"] == 2
    assert (artifacts / "test_predictions.parquet").read_bytes() == Path(
        first.json()["predictions"]
    ).read_bytes()
    assert [path.name for path in folder.iterdir() if not path.name.startswith("std")] == [".vrec"]


def test_a_second_run_reuses_everything_without_starting_ray(first, folder, client):
    second = vrec(folder, *RUN)
    assert set(second["stages"].values()) == {"reused"}
    assert second["metrics"] == first.json()["metrics"]
    assert Path(second["log"]).read_text() == ""
    assert len(client.get_metric_history(second["run_id"], "warmup/valid/ndcg_at_10")) == 3


def test_a_dry_run_tells_what_would_be_computed(first, folder):
    stages = vrec(folder, *RUN, "--dry-run", "loss.beta=0.9")["stages"]
    assert [name for name, state in stages.items() if state != "stored"] == [
        "joint",
        "thoughts",
        "evaluate_valid",
        "evaluate_test",
    ]


def test_one_worker_evaluates_as_two_do(tmp_path):
    one = vrec(tmp_path, "run", "transitions", "data.path=demo")
    two = vrec(
        tmp_path, "run", "transitions", "data.path=demo", "train.workers=3", "--force", "evaluate_test"
    )
    assert [name for name, state in two["stages"].items() if state == "computed"] == ["evaluate_test"]
    assert one["predictions"] == two["predictions"]


def test_a_nan_loss_stops_the_run_and_stores_nothing_of_the_stage(first, folder, client):
    before = set((folder / ".vrec/stages").iterdir())
    failed = Command(folder, *RUN, "joint.learning_rate=1e30", "name=diverging", "--json").wait()
    assert (failed.process.returncode, failed.stdout) == (1, "")
    assert "Stage joint diverged" in failed.stderr
    assert "loss term 'recommendation' is nan" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert set((folder / ".vrec/stages").iterdir()) == before
    (run,) = client.search_runs(
        [client.get_experiment_by_name("vrec").experiment_id], "run_name = 'diverging'"
    )
    assert run.info.status == "FAILED"


def test_a_mistake_fails_before_anything_starts(tmp_path):
    failed = Command(tmp_path, "run", "quickstart", "model.steps=2", "--json").wait()
    assert (failed.process.returncode, failed.stdout) == (1, "")
    assert failed.stderr.startswith("vrec: model.steps is not a setting.")
    assert not (tmp_path / ".vrec").exists()


@pytest.mark.slow
def test_a_pretrained_backbone_runs_as_released_in_bf16_under_zero_3(tmp_path, saved_backbone):
    options = ["train={workers: 2, zero_stage: 3, precision: bf16, activation_checkpointing: true}"]
    options += ["preset=released", f"model.backbone={saved_backbone}", "data.max_train_rows=300"]
    result = vrec(tmp_path, "run", "quickstart", *SMALL, *options, "data.max_eval_rows=40")
    assert list(result["stages"]) == [
        *(name for name in STAGES if name != "collect"),
        "thoughts",
        "evaluate_valid",
        "evaluate_test",
    ]
    assert pl.read_parquet(result["predictions"])["items"].list.n_unique().to_list() == [10] * 40
