"""What saving and loading a checkpoint add to each worker's peak resident memory. Needs Linux.

python experiments/benchmarks/checkpoint_memory.py [--backbone NAME] [--workers 1 2] [--zero-stage 1] [--json]
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from vrec.methods.interface import Objective, Schedule
from vrec.model.loading import load_language_model
from vrec.model.settings import ModelSettings
from vrec_platform.compute import ComputeSettings
from vrec_platform.heap import release_memory
from vrec_platform.storage import Storage
from vrec_platform.train.checkpointer import Checkpointer
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.engine import Engine
from vrec_platform.train.weights_snapshot import WeightsSnapshot

MIB = 2**20


def measure_checkpoint(options: argparse.Namespace, worker_count: int) -> dict[str, Any]:
    """Save a checkpoint in one group of processes, and load it in another."""
    result: dict[str, Any] = {"workers": worker_count}
    with tempfile.TemporaryDirectory() as directory:
        checkpoints = Checkpoints(Storage(options.store or directory), "benchmark", keep=1)
        digests = set()
        try:
            for operation in ("save", "load"):
                spawn = multiprocessing.get_context("spawn")
                with ProcessPoolExecutor(worker_count, spawn, os.dup2, (2, 1)) as pool:
                    arguments = (worker_count, f"{directory}/{operation}", operation, checkpoints, options)
                    futures = [pool.submit(run_worker, rank, *arguments) for rank in range(worker_count)]
                    measurements = [future.result() for future in futures]
                digests |= {measurement["weights_digest"] for measurement in measurements}
                result[f"{operation}_added_mib"] = [round(m["added_bytes"] / MIB, 1) for m in measurements]
                result[f"{operation}_seconds"] = round(measurements[0]["seconds"], 1)
            with checkpoints.store.open(checkpoints.names()[0]) as file:
                result["checkpoint_mib"] = round(file.size() / MIB, 1)  # without the best weights
        finally:
            checkpoints.clear()
    if len(digests) != 1:
        raise RuntimeError("The loaded weights differ from the saved weights.")
    max_added_mib = max(result["save_added_mib"] + result["load_added_mib"])
    return result | {"max_added_fraction": round(max_added_mib / result["checkpoint_mib"], 4)}


def run_worker(
    rank: int,
    worker_count: int,
    rendezvous_path: str,
    operation: str,
    checkpoints: Checkpoints,
    options: argparse.Namespace,
) -> dict[str, Any]:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(worker_count))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    store = dist.FileStore(rendezvous_path, worker_count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=worker_count)
    compute = ComputeSettings(device="cpu", precision=options.precision, zero_stage=options.zero_stage)
    device, checkpointer = compute.claim_device(), Checkpointer(checkpoints, min_interval_seconds=0)
    model = load_language_model(ModelSettings(backbone=options.backbone).source)
    with torch.no_grad():
        for parameter in model.parameters():  # Only a successful load reproduces the saved weights.
            parameter.mul_(1.01 if operation == "save" else 1.0)

    totals: dict[str, Any] = {"added_bytes": 0, "seconds": 0.0}
    with measure_peak_increase(totals):
        position = checkpointer.restore_weights(model)
    engine = Engine(Objective(model, {"loss": 1.0}), Schedule(), compute, device)
    with measure_peak_increase(totals):
        checkpointer.restore_moments(engine.state)
        if operation == "save":  # The most expensive case: the best weights have just changed.
            checkpointer.replace_best_weights(WeightsSnapshot.from_state(engine.state), position)
            checkpointer.save(engine.state, position)
    totals["weights_digest"] = WeightsSnapshot.from_state(engine.state).digest
    engine.close()
    dist.destroy_process_group()
    return totals


@contextmanager
def measure_peak_increase(totals: dict[str, Any]) -> Iterator[None]:
    """Add the block's duration, and its peak resident memory above the initial level, to `totals`."""
    release_memory()  # Otherwise the block's allocations could reuse freed pages, and go unnoticed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current level.
    initial_bytes, start_time = read_peak_resident_bytes(), time.perf_counter()
    yield
    totals["added_bytes"] += read_peak_resident_bytes() - initial_bytes
    totals["seconds"] += time.perf_counter() - start_time


def read_peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--zero-stage", type=int, default=1, choices=[1, 2, 3])
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--store", help="a directory or URI; by default, a temporary directory")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = [measure_checkpoint(options, worker_count) for worker_count in options.workers]
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        print("\n\n".join("\n".join(f"{key}: {value}" for key, value in r.items()) for r in results))


if __name__ == "__main__":
    main()
