"""Real runs that are killed, cut off and crowded. Each must end as an unbroken one does."""

import signal

import psutil
import pytest
from mlflow import MlflowClient

from tests.servers import free_port, serving
from tests.vrec_platform.commands import Command, vrec
from vrec.data import demo
from vrec_platform.registry import Registry

pytestmark = pytest.mark.slow

RUN = [
    *("run", "quickstart", "data.max_train_rows=960", "data.max_eval_rows=40", "model.scratch.width=32"),
    *("model.reasoning_steps=1", "verifier.aspects=[category]", "pretrain.epochs=1"),
    *(f"{stage}={{epochs: 2, batch_size: 16}}" for stage in ("warmup", "joint")),
    "evaluation={diagnostics: false, thoughts: false}",
    "train={threads: 1, checkpoint_seconds: 0}",
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(folder := tmp_path_factory.mktemp("unbroken"), vrec(folder, *RUN))


def outcome(folder, result, uri=None):
    """The digests of all weights and predictions, and the loss at every logged step."""
    registry = Registry(uri or f"sqlite:///{folder}/.vrec/mlflow.db")
    run = registry.get(result["run_id"])
    assert run.status == "finished"
    losses = [registry.history(run.id, f"{stage}/valid/total") for stage in ("warmup", "joint")]
    return {name: link.files for name, link in run.stages.items()}, losses


def inside(folder, stage, step=10):
    """A condition: the stage has a checkpoint from this step or a later one."""
    files = folder / ".vrec/checkpoints"
    return lambda: any(int(file.stem[-10:]) >= step for file in files.glob(f"{stage}-*.safetensors"))


@pytest.fixture(autouse=True)
def _no_files_in_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_killed_worker_is_replaced(tmp_path, unbroken):
    command = Command(tmp_path, *RUN, "--json").until(inside(tmp_path, "warmup"))
    (worker,) = [process for process in command.family() if "RayTrainWorker" in " ".join(title(process))]
    worker.kill()
    assert outcome(tmp_path, command.json()) == unbroken


def title(process):
    try:
        return process.cmdline()[:1]
    except psutil.Error:
        return []


def test_interrupted_and_killed_drivers_go_on_under_one_id(tmp_path, unbroken):
    for request, step in ((signal.SIGINT, 5), (signal.SIGTERM, 40)):
        interrupted = Command(tmp_path, *RUN).until(inside(tmp_path, "warmup", step))
        interrupted.process.send_signal(request)
        assert interrupted.wait().process.returncode == 130
        assert "Traceback" not in interrupted.stderr
        assert "Stopping once stage warmup has written a checkpoint" in interrupted.stderr
    collecting = Command(tmp_path, *RUN)
    collecting.until(lambda: "✓ warmup" in collecting.stderr).kill()
    Command(tmp_path, *RUN).until(inside(tmp_path, "joint", step=70)).kill()
    (killed,) = vrec(tmp_path, "runs", "list")
    assert killed["status"] == "interrupted"

    last = Command(tmp_path, *RUN, "--json")
    assert last.json()["run_id"] == killed["run_id"]
    assert "joint epoch 2" in last.stderr
    assert not inside(tmp_path, "joint", step=0)()
    assert outcome(tmp_path, last.json()) == unbroken


def test_training_outlasts_an_outage_of_mlflow_and_loses_no_metric(tmp_path, unbroken):
    port = free_port()
    server = [
        "mlflow",
        "server",
        "--port",
        port,
        "--workers",
        1,
        "--backend-store-uri",
        "sqlite:///server.db",
    ]
    uri = f"http://127.0.0.1:{port}"
    with serving(tmp_path, port, *server):
        command = Command(tmp_path, *RUN, "--json", MLFLOW_TRACKING_URI=uri).until(inside(tmp_path, "warmup"))
    command.until(lambda: "✓ evaluate_test" in command.stderr)
    with serving(tmp_path, port, *server):
        result = command.json()
        assert outcome(tmp_path, result, uri) == unbroken
        assert result["metrics"].items() <= MlflowClient(uri).get_run(result["run_id"]).data.metrics.items()


def test_two_runs_share_a_store(tmp_path, unbroken):
    commands = [Command(tmp_path, *RUN, f"name={name}", "--json") for name in ("one", "other")]
    assert [outcome(tmp_path, command.json()) for command in commands] == [unbroken] * 2


def test_a_file_that_changed_under_its_name_is_read_again(tmp_path):
    items, events = demo.generate().values()
    items.write_csv(tmp_path / "items.csv")
    results = []
    for log in (events, events.with_columns(item=events["item"].reverse())):  # the same size
        log.write_csv(tmp_path / "log.csv")
        results.append(vrec(tmp_path, "run", "transitions", "data.path=log.csv", "data.items=items.csv"))
    assert set(results[1]["stages"].values()) == {"computed"}
    assert results[0]["predictions"] != results[1]["predictions"]
