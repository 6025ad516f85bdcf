"""A head without CPUs and two worker nodes that cannot see its disk, with the store on an S3 server."""

import shlex
import urllib.request
from contextlib import ExitStack

import polars as pl
import pytest

from tests.servers import QUIET, free_port, serving
from tests.vrec_platform.commands import SMALL, Command, vrec
from vrec.data import demo

HEAD = "127.0.0.2"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The driver's folder and its environment."""
    home, driver = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("driver")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    s3, head = free_port(), free_port()
    environment = QUIET | {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # at 0, no second node may join
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a-test-token",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }
    start = ["ray", "start", "--block", "--object-store-memory=200000000", "--dashboard-agent-listen-port=0"]
    with ExitStack() as servers:
        servers.enter_context(serving(home, s3, "moto_server", "-H", "127.0.0.1", "-p", s3))
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{s3}/bucket", method="PUT"))
        as_head = ["--head", f"--port={head}", "--num-cpus=0", "--include-dashboard=false"]
        for number, role in enumerate(
            [as_head, *[[f"--address={HEAD}:{head}", "--num-cpus=1"]] * 2], start=2
        ):
            port, host = free_port(), f"127.0.0.{number}"
            command = shlex.join([*start, *role, f"--node-ip-address={host}", f"--node-manager-port={port}"])
            blind = "" if role is as_head else f"mount -t tmpfs none {shlex.quote(str(driver))} && "
            node = ["unshare", "--mount", "sh", "-c", f"{blind}exec {command}"]
            servers.enter_context(serving(home, port, *node, host=host, **environment))
        store = f"s3://bucket/vrec?scheme=http&endpoint_override=127.0.0.1:{s3}&region=us-east-1"
        yield driver, environment | {"RAY_ADDRESS": f"{HEAD}:{head}", "VREC_STORAGE": store}


def test_the_doctor_passes_the_shared_store_and_fails_a_local_one(cluster):
    folder, environment = cluster
    assert len([check for check in vrec(folder, "doctor", **environment)["checks"] if check["ok"]]) == 7
    local = Command(folder, "doctor", **environment | {"VREC_STORAGE": str(folder / "store")}).wait()
    assert local.process.returncode == 1
    assert local.stdout.count("does not see the driver's store") == 2


def test_more_gpus_than_there_can_be_are_refused(cluster):
    folder, environment = cluster
    refused = Command(folder, "run", "quickstart", "train.device=cuda", **environment).wait(seconds=60)
    assert (refused.process.returncode, "there can be only 0" in refused.stderr) == (1, True)


def test_a_run_spans_both_nodes_and_its_model_serves(cluster):
    folder, environment = cluster
    for name, table in zip(("items", "log"), demo.generate().values(), strict=True):
        table.write_csv(folder / f"{name}.csv")
    data = ["data.path=log.csv", "data.items=items.csv"]
    result = vrec(folder, "run", "vrec", *data, *SMALL, "train.workers=2", **environment)
    assert result["predictions"].startswith("s3://bucket/vrec/blobs/")
    assert result["metrics"]["test/shuffled_histories/recall_at_10_change_high"] < 0
    assert not (folder / ".vrec/blobs").exists()

    (predictions,) = folder.glob(f".vrec/artifacts/{result['run_id']}/**/test_predictions.parquet")
    row = pl.read_parquet(predictions).row(0, named=True)
    answer = vrec(folder, "recommend", result["run_id"], "--history", *row["history"], **environment)
    assert [item["id"] for item in answer["items"]] == row["items"]
