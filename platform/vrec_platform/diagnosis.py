"""`vrec doctor`: whether the machines, the store and MLflow are fit for a run."""

import platform
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
import torch

from vrec.errors import VrecError
from vrec_platform import cluster
from vrec_platform.fingerprint import library_versions
from vrec_platform.registry import Registry
from vrec_platform.storage import Storage

_SECONDS_FOR_A_NODE = 180


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    detail: str


def doctor() -> list[Finding]:
    """Try everything that a run needs. A failure does not stop the checks that do not depend on it."""
    versions = _versions()
    findings = [
        Finding("versions", True, _listed(versions)),
        _checked("tracking", _tracking),
        storage := _checked("storage", lambda: _storage(Storage(), None)),
        machines := _checked("cluster", _cluster),
    ]
    if not machines.ok:
        return findings
    store, token = Storage() if storage.ok else None, f"doctor/{uuid.uuid4().hex}"
    if store is not None:
        store.write(token, b"")
    try:
        inspect = ray.remote(_inspect_node)
        nodes = {
            f"node {node['NodeManagerAddress']} ({node['NodeID'][:8]})": inspect.options(
                num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node["NodeID"]}
            ).remote(versions, store, token, int(node["Resources"].get("GPU", 0)))
            for node in ray.nodes()
            if node["Alive"]
        }
        return findings + [
            _checked(name, partial(ray.get, answer, timeout=_SECONDS_FOR_A_NODE))
            for name, answer in nodes.items()
        ]
    finally:
        if store is not None:
            store.delete(token)


def _checked(subject: str, check: Callable[[], Any]) -> Finding:
    try:
        return Finding(subject, True, check())
    except Exception as error:
        return Finding(subject, False, str(getattr(error, "cause", error)))  # Ray wraps a node's error


def _versions() -> dict[str, str]:
    """Builds of one release, such as torch's for a CPU and for CUDA, count as equal."""
    releases = {name: version.partition("+")[0] for name, version in library_versions().items()}
    return {"python": ".".join(platform.python_version_tuple()[:2])} | releases


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _tracking() -> str:
    with cluster.environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10"):
        registry = Registry()
        return f"{len(registry.runs())} runs in {registry.address}"


def _storage(store: Storage, token: str | None) -> str:
    if token is not None and not store.exists(token):
        raise VrecError("It does not see the driver's store. Set VREC_STORAGE to a shared folder or a URI.")
    name = f"doctor/{uuid.uuid4().hex}"
    store.write(name, b"vrec")
    store.read(name)
    store.delete(name)
    return f"reads and writes {store.root}"


def _cluster() -> str:
    cluster.connect()
    if missing := cluster.missing_machines():
        raise VrecError(f"{missing} of the cluster file's machines are not up. `ray monitor` shows why.")
    machines, alive = cluster.machines(), sum(node["Alive"] for node in ray.nodes())
    cpus, gpus = sum(machine.cpus for machine in machines), sum(machine.gpus for machine in machines)
    asleep = (
        f"; {len(machines) - alive} start on demand, and are NOT checked" if len(machines) > alive else ""
    )
    return f"{len(machines)} machines with {cpus} cores and {gpus} GPUs{asleep}"


def _inspect_node(expected: dict[str, str], store: Storage | None, token: str, gpus: int) -> str:
    if different := {name: found for name, found in _versions().items() if found != expected[name]}:
        raise VrecError(f"It has {_listed(different)}, unlike the driver. Install constraints.txt on both.")
    if torch.cuda.device_count() < gpus:
        raise VrecError(
            f"Ray counts {gpus} GPUs, and torch {torch.cuda.device_count()}. Install a CUDA build of torch."
        )
    devices = [torch.cuda.get_device_name(index) for index in range(gpus)]
    return "; ".join(
        ["same versions", ", ".join(devices) or "no GPU", *([_storage(store, token)] if store else [])]
    )
