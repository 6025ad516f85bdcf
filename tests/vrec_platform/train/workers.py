"""Real DeepSpeed processes without Ray, which stay up for many trainings."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import torch
import torch.distributed as dist

from tests import tiny
from vrec_platform.compute import ComputeSettings
from vrec_platform.storage import Storage
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.engine import Engine
from vrec_platform.train.execution import configure_execution
from vrec_platform.train.loop import Decision, Training, Validation


class Workers:
    def __init__(self, count, folder, backend="gloo"):
        spawn, file = multiprocessing.get_context("spawn"), folder / "rendezvous"
        self.pools = [
            ProcessPoolExecutor(1, spawn, initializer=_join, initargs=(rank, count, file, backend))
            for rank in range(count)
        ]

    def train(self, *arguments, **options):
        """Return rank 0's result."""
        return [future.result(timeout=60) for future in self.submit(*arguments, **options)][0]  # noqa: RUF015

    def submit(
        self,
        stage,
        tensors,
        store,
        stop_at=None,
        *,
        stop_decision=Decision.CHECKPOINT_AND_STOP,
        context=nullcontext,
        **compute,
    ):
        """Return each rank's future. Each rank trains inside `context()`, which must be picklable."""
        arguments = (stage, tensors, store, {stop_at: stop_decision}, context, compute)
        return [pool.submit(_train, *arguments) for pool in self.pools]

    def saved_activations(self, stage, tensors, checkpointing):
        return self.pools[0].submit(_saved_activations, stage, tensors, checkpointing).result(timeout=60)

    def run_on_each_rank(self, function, *arguments):
        futures = [pool.submit(function, *arguments) for pool in self.pools]
        return [future.result(timeout=60) for future in futures]

    def close(self):
        for pool in self.pools:
            pool.shutdown()


def _join(rank, count, file, backend):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.FileStore(str(file), count), rank=rank, world_size=count)


def _train(stage, tensors, store, decisions, context, compute):
    settings = ComputeSettings(**{"device": "cpu", "precision": "fp32"} | compute)
    checkpoints = Checkpoints(Storage(store), "stage", settings.keep_checkpoints)
    inputs = tiny.inputs(**tensors)
    with context():
        return Training(
            stage,
            inputs,
            settings,
            Validation(3, 4),
            checkpoints,
            lambda done, *_: decisions.get(done, Decision.CONTINUE),
        ).run()


def _saved_activations(stage, tensors, checkpointing):
    """How many values a new engine's first pass keeps for its backward pass."""
    inputs, sizes = tiny.inputs(**tensors), []
    settings = ComputeSettings(device="cpu", precision="fp32", activation_checkpointing=checkpointing)
    objective = stage.seeded_objective(inputs)
    configure_execution(objective, settings)
    engine = Engine(objective, stage.schedule, settings, torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        tiny.compute_terms(objective, stage.rows(inputs, "train"))
    engine.close()
    return sum(sizes)
