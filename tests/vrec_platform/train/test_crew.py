"""Real Ray Train workers on one embedded cluster with two logical GPUs. The tasks compute on CPUs."""

import json
import logging
import os
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest
import ray
import torch
from ray import cloudpickle

from vrec.errors import VrecError
from vrec.methods.interface import MapStage, RowMapper
from vrec_platform import cluster, mapping
from vrec_platform.compute import ComputeSettings
from vrec_platform.jobs import Job
from vrec_platform.runtime import waiting
from vrec_platform.runtime.ray_compat import remove_orphaned_placement_groups
from vrec_platform.store import Store
from vrec_platform.train import crew as crew_module
from vrec_platform.train.crew import Crew, RunStopped
from vrec_platform.train.loop import Decision
from vrec_platform.train.worker import TrainTask

pytestmark = pytest.mark.slow

HUB_TOKEN = "hf_a_secret_that_no_log_may_hold"
GPU = ComputeSettings(device="cuda", threads=1, restarts=0)
CPU = ComputeSettings(device="cpu", threads=1, restarts=0)


class ProcessIdMapper(RowMapper):
    def forward(self, rows):
        return {"row": rows["row"], "pid": torch.full_like(rows["row"], os.getpid())}


class ProcessIdStage(MapStage):
    @property
    def needs(self):
        return ()

    def rows(self, inputs):
        return {"row": torch.arange(10)}

    def mapper(self, inputs):
        return ProcessIdMapper()


@dataclass(frozen=True)
class FunctionTask(TrainTask):
    function: Any

    def run(self, rank, send_event):
        self.job.open_inputs()
        return self.function(send_event)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    variables = {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 2, "GPU": 2}), "CUDA_VISIBLE_DEVICES": "2,10"}
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with pytest.MonkeyPatch.context() as patch:
        with cluster.environment(**variables):
            cluster.connect()
        patch.setattr("vrec_platform.train.rendezvous.OneMachineConfig.__init__", init_with_gloo)
        yield Store(tmp_path_factory.mktemp("store"))
        ray.shutdown()


def init_with_gloo(config, file, backend):
    config.file, config.backend = file, "gloo"


@pytest.fixture
def crew(store):
    yield (crew := Crew())
    crew.dismiss()
    wait_until(lambda: get_free_gpu_count() == 2)


@pytest.fixture
def notices(monkeypatch):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    monkeypatch.setattr(waiting.NOTICE_LOG, "handlers", [handler])
    monkeypatch.setattr(waiting, "REPORT_INTERVAL_SECONDS", 1.0)
    return messages


def create_task(store, compute, function):
    return FunctionTask(Job(ProcessIdStage(name="example"), store, {}, compute), None, None, function)


def get_free_gpu_count():
    return ray.available_resources().get("GPU", 0)


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def raise_on_event(error):
    def listener(event):
        raise error

    return listener


def test_workers_get_their_own_gpu_and_the_hub_token_but_no_log_does(store, crew, monkeypatch):
    def describe_worker(send_event):
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        local_device = devices[int(os.environ["LOCAL_RANK"])]
        send_event((str(*ray.get_gpu_ids()), local_device, os.environ["HF_TOKEN"]))

    monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)
    events = []
    task = create_task(store, GPU.model_copy(update={"workers": 2}), describe_worker)
    crew.run_task(task, events.append)
    assert sorted(events) == [("10", "10", HUB_TOKEN), ("2", "2", HUB_TOKEN)]
    logs = [path for path in get_log_directory().rglob("*") if path.is_file()]
    assert logs
    assert [path for path in logs if HUB_TOKEN.encode() in path.read_bytes()] == []
    assert HUB_TOKEN not in repr(task)


def get_log_directory():
    return Path(ray._private.worker.global_worker.node.get_logs_dir_path())


def test_interrupt_waits_for_a_slow_checkpoint_but_a_stop_does_not(store, crew, notices, monkeypatch):
    checkpoint = Path(store.root, "checkpoint")

    def write_slow_checkpoint(send_event):
        while send_event("progress") == Decision.CONTINUE:
            time.sleep(0.1)
        time.sleep(4)
        checkpoint.write_text(str(os.getpid()))

    def write_very_slow_checkpoint(send_event):
        send_event(os.getpid())
        time.sleep(600)

    monkeypatch.setattr(crew_module, "_STOP_TIMEOUT_SECONDS", 2)
    with pytest.raises(KeyboardInterrupt):
        crew.run_task(create_task(store, GPU, write_slow_checkpoint), raise_on_event(KeyboardInterrupt))
    assert checkpoint.exists()
    assert crew.is_running
    for text in ("1 Ray Train worker(s) with 1 CPU and 1 GPU", "Stopping once", "the checkpoint of stage"):
        assert any(text in message for message in notices), notices

    start_time = time.monotonic()
    with pytest.raises(RunStopped):
        crew.run_task(create_task(store, GPU, write_very_slow_checkpoint), raise_on_event(RunStopped))
    wait_until(lambda: get_free_gpu_count() == 2)
    assert time.monotonic() - start_time < 60


def test_map_stages_reuse_workers_and_an_unloadable_stage_fails(store, crew, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "is_embedded", lambda: False)
    job = Job(ProcessIdStage(name="example"), store, {}, CPU)
    tables = [mapping.map_rows(job, 3, crew, lambda progress: None)[0] for _ in range(2)]
    worker_pid = crew.run_task(create_task(store, CPU, lambda send_event: os.getpid()), print)
    for table in tables:
        assert table["row"].tolist() == list(range(10))
        assert table["pid"].tolist() == [worker_pid] * 10  # Not Ray Data, whose autoscaler requests nodes.

    (tmp_path / "driver_only.py").write_text("def run(send_event): pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(VrecError, match=r"cannot load the stage.*No module named 'driver_only'"):
        crew.run_task(create_task(store, CPU, import_module("driver_only").run), print)


def test_placement_groups_of_a_dead_actor_are_removed_even_if_pending(store):
    @ray.remote(num_cpus=0)
    class Owner:
        def reserve(self):
            return [ray.util.placement_group([{"GPU": 1}]) for _ in range(2)]

    own_group = ray.util.placement_group([{"GPU": 1}])
    assert own_group.wait(60)
    owner = Owner.remote()
    groups = [own_group, *ray.get(owner.reserve.remote())]

    def get_states():
        remove_orphaned_placement_groups()
        return [ray.util.placement_group_table(group)["state"] for group in groups]

    wait_until(lambda: get_states() == ["CREATED", "CREATED", "PENDING"])
    ray.kill(owner)
    wait_until(lambda: get_states() == ["CREATED", "REMOVED", "REMOVED"])
    ray.util.remove_placement_group(own_group)


def test_autoscaler_events_reach_the_user(store, notices, monkeypatch):
    monkeypatch.setattr(cluster, "is_embedded", lambda: False)
    with (get_log_directory() / "monitor.log").open("a") as log:
        log.write("INFO monitor.py:1 -- :event_summary:Failed to launch 1 node(s) of type gpu: no quota.\n")
    wait_until(lambda: "Autoscaler: Failed to launch 1 node(s) of type gpu: no quota." in notices, 30)
