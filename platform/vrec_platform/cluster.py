"""Starting or joining Ray, and fitting a run's workers to the machines."""

import atexit
import json
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import ray
import torch
import yaml
from ray._common.utils import get_system_memory
from ray._private import auto_init_hook, ray_constants
from ray._private import worker as ray_worker
from ray._private.utils import get_num_cpus

from vrec.errors import SettingError
from vrec_platform.compute import ComputeSettings
from vrec_platform.fingerprint import sources
from vrec_platform.locations import is_submitted_job
from vrec_platform.runtime.waiting import NOTICE_LOG, NOTICE_PREFIX, WaitReporter

WORKER_LOG = logging.Logger(
    "workers"
)  # outside the tree of loggers, so that it reaches only a run's log file
_CLUSTER_FILE = "ray_bootstrap_config.yaml"
_MIN_RUN_BYTES = 3 * 2**30
_MOST_THREADS = {"cpu": 16, "cuda": 4}
_PARAMETERS_PER_THREAD = 2**20
# Libraries read these on import. HF_TOKEN travels with each `Job` instead.
_FORWARDED_VARIABLES = (
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_OFFLINE",
    "OMP_WAIT_POLICY",
    "OPENBLAS_THREAD_TIMEOUT",
)
_embedded_node_ids: set[str] = set()


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int

    @staticmethod
    def of(resources: dict[str, float]) -> Machine:
        return Machine(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def connect() -> None:
    """Join the cluster that `RAY_ADDRESS` names, or start one on loopback. It ends with this process."""
    if ray.is_initialized():
        return
    ray_worker.print_to_stdstream = _log_worker_output  # Ray has no setting for where this goes
    auto_init_hook.enable_auto_connect = False  # or a thread that outlives Ray starts one with its defaults
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if _is_address_local():
        with WaitReporter("Ray to start"):
            _start_embedded()
    else:
        try:
            with WaitReporter(f"the Ray cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}"):
                ray.init(runtime_env=_runtime_env())
        except ConnectionError as error:
            raise SettingError(
                f"RAY_ADDRESS: no cluster answers ({error}). Correct it, or unset it."
            ) from None
    if callable(on_sigterm) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own in place of the caller's


def is_embedded() -> bool:
    """Return whether `connect` has started the cluster from this process, or would start it."""
    if not ray.is_initialized():
        return _is_address_local()
    return ray.get_runtime_context().get_node_id() in _embedded_node_ids


def is_private() -> bool:
    """Whether the cluster is this machine alone, on loopback."""
    return [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def machines(device: str = "auto") -> list[Machine]:
    """Those that are up, and those that the autoscaler would start for a run on `device`."""
    if _is_address_local() and not ray.is_initialized():  # a run that reuses every stage never starts Ray
        return [Machine(int(get_num_cpus()), torch.cuda.device_count())]
    connect()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    alive = Counter(map(Machine.of, nodes))
    return list((alive | _launchable(device)).elements())


def missing_machines() -> int:
    """How many of the machines that an on-premises cluster file lists have not joined yet."""
    listed = 1 + len(_cluster_file().get("provider", {}).get("worker_ips", ()))
    return max(0, listed - len(machines()))


def fitted(compute: ComputeSettings, sharers: int = 1) -> ComputeSettings:
    """`compute` with nothing left on auto, for one of `sharers` runs that share the cluster."""
    gpus = sum(machine.gpus for machine in machines())
    if compute.device != "cpu" and gpus < compute.workers and (missing := missing_machines()):
        raise SettingError(
            f"train.device: {missing} of the cluster's machines are not up, so its GPUs cannot be counted. "
            "Wait for them, or set train.device=cpu."
        )
    device = compute.device if compute.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda" and compute.workers > gpus:
        raise SettingError(
            f"train.workers: {compute.workers} workers need as many GPUs, and there can be only {gpus}. "
            "Lower train.workers, or set train.device=cpu."
        )
    available = machines(device)
    if device == "cuda":
        share = min(machine.cpus // machine.gpus for machine in available if machine.gpus)
    else:
        cpus = [machine.cpus for machine in available]
        workers = compute.workers * sharers
        share = max(
            (n for n in range(1, max(cpus) + 1) if sum(cpu // n for cpu in cpus) >= workers), default=1
        )
    precision = compute.precision if compute.precision != "auto" else "bf16" if device == "cuda" else "fp32"
    threads = compute.threads or max(1, min(share, _MOST_THREADS[device]))
    resolved: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    if compute.parameters_per_thread is None:
        resolved["parameters_per_thread"] = 0 if compute.threads else _PARAMETERS_PER_THREAD
    return compute.model_copy(update=resolved)


def worker_resources(compute: ComputeSettings, sharers: int) -> dict[str, float]:
    """What one worker reserves: never more than its share, or it could wait for ever for the rest."""
    most = fitted(compute.model_copy(update={"threads": None}), sharers).threads or 1
    cpus: float = min(compute.threads or 1, most)
    cores = sum(machine.cpus for machine in machines(compute.device))
    if compute.workers > cores > 0:
        cpus = (1000 // -(-compute.workers // cores)) / 1000
    return {"CPU": cpus, "GPU": int(compute.device == "cuda")}


def capacity(compute: ComputeSettings, memory_bytes: int) -> int:
    """Return how many such runs fit side by side, if the processes of each need `memory_bytes` in all."""
    available, threads = machines(compute.device), compute.threads or 1
    if fitted(compute).device == "cuda":
        workers = sum(machine.gpus for machine in available)
    else:
        workers = sum(machine.cpus // threads for machine in available)
    return max(1, min(workers // compute.workers, 1 // _get_memory_fraction(memory_bytes)))


def get_cluster_fraction(compute: ComputeSettings, memory_bytes: int, sharers: int) -> Fraction:
    """Return a run's fraction of the scarcest resource. Runs whose fractions sum to 1 fit side by side."""
    fraction = Fraction(1, sharers)  # `fitted` gives a CPU run that many of the cores.
    if fitted(compute).device == "cuda":
        fraction = Fraction(compute.workers, sum(machine.gpus for machine in machines()))
    return min(max(fraction, _get_memory_fraction(memory_bytes)), Fraction(1))


def _get_memory_fraction(memory_bytes: int) -> Fraction:
    """Return a run's fraction of this node's memory. It holds the workers too if it is the only node."""
    required_bytes = max(_MIN_RUN_BYTES, memory_bytes if len(machines()) == 1 else 0)
    return Fraction(required_bytes, get_system_memory())


def on_this_node() -> dict[str, Any]:
    """Options that keep a task or actor beside its caller."""
    return {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


def _cluster_file() -> dict[str, Any]:
    """What `ray up` left on the head."""
    file = Path.home() / _CLUSTER_FILE
    return yaml.safe_load(file.read_bytes()) if not _is_address_local() and file.exists() else {}


def _launchable(device: str) -> Counter[Machine]:
    config, found = _cluster_file(), Counter[Machine]()
    for name, kind in config.get("available_node_types", {}).items():
        if kind.get("resources") and not (device == "cpu" and kind["resources"].get("GPU")):
            workers = min(kind.get("max_workers", 0), config["max_workers"])
            found[Machine.of(kind["resources"])] += workers + (name == config["head_node_type"])
    return found


def _log_worker_output(data: dict[str, Any], ignore_prefix: bool) -> None:
    if data["pid"] == "autoscaler":
        for line in ray_worker.filter_autoscaler_events(data["lines"]):
            if not line.startswith("Tip:"):
                (WORKER_LOG if is_embedded() else NOTICE_LOG).warning("Autoscaler: %s", line)
        return
    for line in data["lines"]:
        if line.startswith(NOTICE_PREFIX):
            NOTICE_LOG.warning("%s", line.removeprefix(NOTICE_PREFIX))
        else:
            WORKER_LOG.info("(%s %s) %s", data.get("actor_name") or "worker", data["pid"], line)


def _is_address_local() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") in ("", "local")


def _start_embedded() -> None:
    """Ray's defaults listen on every interface, and probe public DNS and cloud metadata addresses."""
    home = _scratch_folder()
    # Ray skips the metadata probe only if it finds this file in its home, so it gets a home of its own.
    (home / _CLUSTER_FILE).write_text("{}")
    runtime_env = _runtime_env()
    runtime_env["env_vars"]["HOME"] = str(Path.home())
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ray_constants.ENABLE_RAY_CLUSTER = False  # the variable below, which this process has read already
    with environment(
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_AUTH_TOKEN=_token(),
        # There is no dashboard. Ray Train would look for one, in whatever cluster was last started here.
        RAY_API_SERVER_ADDRESS="http://127.0.0.1:0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this keeps every listener on loopback
        RAY_worker_niceness="0",  # at Ray's 15, any other busy program stalls a run
        RAY_idle_worker_killing_time_threshold_ms="120000",  # a new worker spends seconds on imports
        # Prestarted workers lack the runtime environment, so no task could use them.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        # Only a dashboard would read these.
        RAY_enable_metrics_collection="0",
        RAY_task_events_report_interval_ms="0",
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
    ):
        ray.init(address="local", include_dashboard=False, runtime_env=runtime_env)
    _embedded_node_ids.add(ray.get_runtime_context().get_node_id())


def _runtime_env() -> dict[str, Any]:
    """Workers run a copy of the driver's code, so that editing the source cannot disturb a run."""
    code = _scratch_folder() / "code"
    for name, source in sources().items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text(source, "utf-8")
    variables = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    env: dict[str, Any] = {"env_vars": variables}
    if is_submitted_job():  # a submitted job has its working directory already
        job_config = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        for name in (job_config.get("runtime_env") or {}).get("env_vars", ()):
            variables.pop(name, None)  # Ray rejects a variable that both the job and `ray.init` set.
        return env | {"py_modules": [str(package) for package in code.iterdir()]}
    return env | {"working_dir": str(code)}


@cache
def _scratch_folder() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="vrec-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def _token() -> str:
    return os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex()


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
