"""Downloads, Ray Data's parsing, and `vrec data inspect`."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
import ray

import vrec_platform as vp
from tests.data.files import CATALOGUE, LOG, write
from tests.data.test_sources import PUBLISHED
from tests.vrec_platform.commands import Command
from vrec.data.settings import DataSettings
from vrec.data.sources import locate
from vrec.errors import DataError, SettingError
from vrec_platform.config import Config
from vrec_platform.datasets import dataset_names, with_dataset
from vrec_platform.downloads import fetch
from vrec_platform.parsing import parse_in_parallel
from vrec_platform.recipe import read_recipe


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        server.requests.append(name)
        body = server.files.get(name, b"")
        body = body.encode() if isinstance(body, str) else body
        self.send_response(200 if body else 404)
        if server.fault != "cut, of unknown size":
            self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "text/html" if server.fault == "a web page" else "text/plain")
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if server.fault.startswith("cut") else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    monkeypatch.setenv("VREC_STORAGE", str(tmp_path / "store"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.files, server.requests, server.fault = {}, [], ""
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["cut", "cut, of unknown size", "a web page", "missing"])
def test_a_broken_download_leaves_nothing_and_a_whole_one_is_kept(tmp_path, publisher, fault):
    whole, uri = gzip.compress(LOG.encode()), f"{publisher.address}/log.csv.gz"
    publisher.files, publisher.fault = {} if fault == "missing" else {"log.csv.gz": whole}, fault
    with pytest.raises(DataError, match=r"data\.path: cannot download"):
        fetch("data.path", uri)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []
    publisher.files, publisher.fault = {"log.csv.gz": whole}, ""
    assert fetch("data.path", uri).read_bytes() == fetch("data.path", uri).read_bytes() == whole
    assert len(publisher.requests) == 2


@pytest.mark.parametrize(
    "uri", ["http://ann:hunter2@127.0.0.1/a.csv", "http://127.0.0.1/a.csv?Signature=hunter2"]
)
def test_a_uri_with_a_secret_is_refused_before_a_run_can_record_it(uri):
    with pytest.raises(SettingError, match="runs record their settings") as refusal:
        Config.from_values({"method": "popularity", "data": {"path": uri}})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("name", dataset_names())
def test_each_dataset_of_the_paper_is_downloaded_and_prepared(publisher, name):
    data = with_dataset({}, name)["data"]
    assert Config.from_values(read_recipe(f"paper/{name}")).run.data.path == data["path"]
    files = PUBLISHED[name if name in PUBLISHED else "amazon 2018"].values()
    names = {key: data[key].rpartition("/")[2] for key in ("path", "items")}
    publisher.files = dict(zip(names.values(), files, strict=True))
    audit = vp.inspect_data(
        name, {f"data.{key}": f"{publisher.address}/{file}" for key, file in names.items()}
    )
    assert (audit["items"], audit["rows"]) == (3, {"train": 22, "valid": 3, "test": 3})


@pytest.fixture(scope="module")
def _shared_ray():
    """The first test that needs the embedded Ray starts it, and the module's other tests reuse it."""
    yield
    ray.shutdown()


@pytest.mark.usefixtures("_shared_ray")
@pytest.mark.parametrize(
    ("name", "worker_count", "block_bytes"), [("amazon", 1, 10**6), ("amazon", 3, 200), ("own", 2, 500)]
)
def test_parallel_parsing_matches_serial_parsing(tmp_path, name, worker_count, block_bytes):
    write(
        tmp_path, PUBLISHED["amazon 2018"] if name == "amazon" else {"log.csv": LOG, "items.csv": CATALOGUE}
    )
    source = locate(DataSettings(path=str(tmp_path)))
    tables = parse_in_parallel(source, workers=worker_count, block_bytes=block_bytes)
    assert all(tables[part].equals(table) for part, table in source.read().items())


@pytest.mark.usefixtures("_shared_ray")
def test_a_run_logs_the_audit_that_inspect_prints_and_excludes_seen_items(tmp_path, monkeypatch):
    shown = Command(tmp_path, "data", "inspect", "demo", "data.min_user_events=6", "--json").wait()
    audit = json.loads(shown.stdout)
    assert "dropped: rare user" in shown.stderr
    assert list(tmp_path.glob(".vrec")) == []

    monkeypatch.setenv("VREC_STORAGE", str(tmp_path / ".vrec"))
    overrides = ["data.path=demo", "data.min_user_events=6"]
    plain = vp.run("transitions", overrides)
    unseen = vp.run("transitions", [*overrides, "evaluation.exclude_seen=true"])
    metrics = plain.metrics
    assert metrics["prepare/events/dropped/rare_user"] == audit["events"]["dropped"]["rare_user"] > 0
    assert metrics["test/slice/popular/rows"] + metrics["test/slice/tail/rows"] == audit["rows"]["test"]
    for run, repeats in ((plain, True), (unseen, False)):
        lists = pl.read_parquet(run.predictions)
        assert (
            lists.select(pl.col("items").list.set_intersection("history").list.len().gt(0).any()).item()
            == repeats
        )
        assert run.metrics["test/coverage_at_10"] == lists["items"].explode().n_unique() / audit["items"]
    refused = Command(tmp_path, "compare", plain.run_id, unseen.run_id).wait()
    assert "evaluation.exclude_seen" in refused.stderr
