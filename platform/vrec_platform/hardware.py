"""How much memory and disk space a run can use at most. `math.inf` stands for an unknown amount."""

import math
import shutil
from pathlib import Path

import psutil
import ray
import torch

from vrec_platform import cluster
from vrec_platform.estimation import Resources
from vrec_platform.storage import Storage

_NODE_TIMEOUT_SECONDS = 60
_node_memory_cache: dict[str, tuple[float, float]] = {}  # by node id


def get_available_resources(device: str, store: Storage) -> Resources:
    """Return the largest GPU's memory, all nodes' memory with swap, and the store's free space."""
    nodes = _get_node_memory(device)
    gpu_bytes = max(gpu_bytes for gpu_bytes, _ in nodes) or math.inf
    return Resources(gpu_bytes, sum(host_bytes for _, host_bytes in nodes), _get_free_bytes(store), math.inf)


def _get_node_memory(device: str) -> list[tuple[float, float]]:
    if not ray.is_initialized() or cluster.is_private():
        return [_measure_local_memory(torch.cuda.device_count() if device == "cuda" else 0)]
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if len(cluster.machines(device)) > len(nodes) or cluster.missing_machines():
        return [(math.inf, math.inf)]  # The other nodes may be larger.
    measure = ray.remote(_measure_local_memory)
    requests = {
        node_id: measure.options(
            num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": node_id}
        ).remote(int(resources.get("GPU", 0)))
        for node_id, resources in nodes.items()
        if node_id not in _node_memory_cache
    }
    try:
        answers = ray.get(list(requests.values()), timeout=_NODE_TIMEOUT_SECONDS)
    except ray.exceptions.RayError:
        answers = [(math.inf, math.inf)] * len(requests)
    _node_memory_cache.update(zip(requests, answers, strict=True))
    return [_node_memory_cache[node_id] for node_id in nodes]


def _measure_local_memory(gpu_count: int) -> tuple[float, float]:
    """Return the bytes of this node's largest GPU (unknown unless all are visible) and of its host."""
    gpu_bytes: float = math.inf
    if torch.cuda.device_count() >= gpu_count:
        gpu_bytes = max(
            (torch.cuda.get_device_properties(i).total_memory for i in range(gpu_count)), default=0
        )
    return gpu_bytes, psutil.virtual_memory().total + psutil.swap_memory().total


def _get_free_bytes(store: Storage) -> float:
    if not store.is_local:
        return math.inf
    root = Path(store.root)
    usage = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists()))
    return usage.free if usage.total else math.inf  # Some network file systems report zeros.
