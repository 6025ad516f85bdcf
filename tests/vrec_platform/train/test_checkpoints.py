"""What checkpoints write, when they write it, and how ranks behave while the store is slow or failing."""

import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.vrec_platform.train.test_loop import stage, tensors
from vrec_platform.cleaning import _OURS
from vrec_platform.storage import Storage, StorageError
from vrec_platform.tensor_file import serialize_tensors
from vrec_platform.train.checkpoint_timer import CheckpointTimer
from vrec_platform.train.checkpoints import Checkpoints, Position
from vrec_platform.train.engine import Engine
from vrec_platform.train.loop import Decision

# Three steps an epoch. The validation loss falls in every epoch.
THREE_EPOCHS = stage(aspects=(), schedule={"epochs": 3, "patience": 3, "select": "loss"})


@contextmanager
def log_events(log_path, write_delay_seconds=0):
    """Append a line to `log_path` before each forward pass, and after each write to the store."""
    write, forward = Storage.write, Engine.run

    def append_line(line):
        with log_path.open("a") as log:
            print(line, file=log)

    def write_and_log(self, name, contents):
        chunks = [bytes(chunk) for chunk in contents]
        time.sleep(write_delay_seconds)  # The other ranks have sent all their shards.
        write(self, name, chunks)
        append_line(name)

    def log_and_forward(self, *arguments, **options):
        append_line("forward")
        return forward(self, *arguments, **options)

    with patch.object(Storage, "write", write_and_log), patch.object(Engine, "run", log_and_forward):
        yield


def fail_during_write():
    def write(self, name, contents):
        next(contents), next(contents)
        raise StorageError("no space left")

    return patch.object(Storage, "write", write)


def simulate_one_node_per_rank():
    return patch("socket.gethostname", lambda: f"node-{dist.get_rank()}")


def delete_checkpoints_before_each_step(directory):
    step = Engine.step

    def clear_and_step(self, *arguments):
        if dist.get_rank() == 0:
            Checkpoints(Storage(directory), "stage", keep=1).clear()
        return step(self, *arguments)

    return patch.object(Engine, "step", clear_and_step)


def test_no_rank_enters_next_step_during_slow_write(workers, tmp_path):
    context = partial(log_events, tmp_path / "log", write_delay_seconds=0.5)
    workers[2].train(stage(), tensors(), tmp_path, stop_at=2, checkpoint_seconds=0, context=context)
    first, second = (f"checkpoints/stage-{step:010}.safetensors" for step in (1, 2))
    assert (tmp_path / "log").read_text().split() == [
        "forward",
        "forward",
        first,
        "forward",
        "forward",
        second,
    ]


def test_failed_write_raises_on_every_rank_and_leaves_workers_usable(workers, tmp_path):
    for future in workers[2].submit(stage(), tensors(), tmp_path, stop_at=1, context=fail_during_write):
        with pytest.raises(StorageError, match="no space left"):
            future.result(timeout=60)
    assert workers[2].train(stage(), tensors(), tmp_path, stop_at=1) is None


def test_stop_writes_no_checkpoint_even_if_one_is_due(workers, tmp_path):
    options = {"stop_at": 2, "stop_decision": Decision.STOP, "checkpoint_seconds": 0}
    assert workers[2].train(stage(), tensors(), tmp_path, **options) is None
    assert [file.name for file in tmp_path.glob("checkpoints/*")] == ["stage-0000000001.safetensors"]


def test_best_weights_are_written_once_per_improvement_and_deleted_when_unreferenced(workers, tmp_path):
    options = {"checkpoint_seconds": 0, "context": partial(log_events, tmp_path / "log")}
    workers[1].train(THREE_EPOCHS, tensors(), tmp_path, stop_at=4, **options)
    workers[1].train(THREE_EPOCHS, tensors(), tmp_path, stop_at=6, **options)
    assert len(list(tmp_path.glob("checkpoints/*best*"))) == 2  # The checkpoints of steps 5 and 6 differ.
    workers[1].train(THREE_EPOCHS, tensors(), tmp_path, **options)
    written_names = [line for line in (tmp_path / "log").read_text().split() if "best" in line]
    assert [int(name.removesuffix(".safetensors")[-10:]) for name in written_names] == [3, 6]
    assert list(tmp_path.glob("checkpoints/*best*")) == [tmp_path / written_names[1]]


def test_best_weights_survive_resume_on_other_nodes(workers, tmp_path):
    data = tensors()
    data["valid"] = data["train"] | {"target": data["train"]["target"].roll(1)}  # It overfits.
    subject = stage(
        aspects=(), schedule={"epochs": 60, "patience": 2, "select": "loss", "learning_rate": 0.03}
    )
    expected = workers[1].train(subject, data, tmp_path, checkpoint_seconds=0)
    assert expected.report["best_epoch"] == expected.report["epochs"] - 2
    # Only the last step remains, so the best weights can come only from the store.
    for future in workers[2].submit(subject, data, tmp_path, stop_at=1, context=simulate_one_node_per_rank):
        assert_close(future.result(timeout=60).weights, expected.weights, rtol=0, atol=0)


def test_every_node_receives_complete_weights(workers, tmp_path):
    expected = workers[2].train(stage(), tensors(), tmp_path)
    for future in workers[2].submit(stage(), tensors(), tmp_path, context=simulate_one_node_per_rank):
        assert_close(future.result(timeout=60).weights, expected.weights, rtol=0, atol=0)


def test_stage_outlasts_deletion_of_its_checkpoints_by_concurrent_run(workers, tmp_path):
    expected = workers[1].train(THREE_EPOCHS, tensors(), tmp_path)
    options = {"checkpoint_seconds": 0, "context": partial(delete_checkpoints_before_each_step, tmp_path)}
    workers[1].train(THREE_EPOCHS, tensors(), tmp_path, stop_at=5, **options)
    resumed = workers[1].train(THREE_EPOCHS, tensors(), tmp_path, stop_at=1, **options)
    assert_close(resumed.weights, expected.weights, rtol=0, atol=0)


def test_checkpoint_without_its_best_weights_is_skipped_and_clean_knows_both_files(tmp_path):
    checkpoints = Checkpoints(Storage(tmp_path), f"stage-{'a' * 32}", keep=1)
    best_weights_name = checkpoints.save_best_weights(
        serialize_tensors({"weight": torch.ones(2)}), "b" * 32, 3
    )
    checkpoints.save(Position(step=4, best_weights_name=best_weights_name), {"weight": torch.zeros(2)})
    (name,) = checkpoints.names()
    for file_name in (name, best_weights_name):
        assert _OURS.fullmatch(file_name)
        assert file_name.rpartition("-")[0] == f"checkpoints/{checkpoints.label}"
    assert checkpoints.open(name).position.step == 4
    checkpoints.store.delete(best_weights_name)
    assert checkpoints.open(name) is None


@pytest.mark.parametrize("bytes_per_second", [50e6, 100e6, 500e6])
def test_checkpoints_take_at_most_five_percent_from_first_one(bytes_per_second):
    checkpoint_bytes, now, total_write_seconds = 25 * 10**9, 0.0, 0.0
    timer = CheckpointTimer(120, lambda byte_count: byte_count / bytes_per_second, lambda: now)
    for _ in range(5000):
        now += 10
        if timer.is_due(checkpoint_bytes):
            write_seconds = checkpoint_bytes / bytes_per_second
            now, total_write_seconds = now + write_seconds, total_write_seconds + write_seconds
            timer.record_write(checkpoint_bytes, write_seconds)
            assert total_write_seconds <= 0.05 * now
    assert total_write_seconds > 0.04 * now


def test_small_checkpoint_is_due_after_configured_interval_without_probe():
    times = iter([0, 119, 120])
    timer = CheckpointTimer(120, pytest.fail, lambda: next(times))
    assert [timer.is_due(1000), timer.is_due(1000)] == [False, True]


def test_throughput_probe_leaves_no_file(tmp_path):
    assert Checkpoints(Storage(tmp_path), "stage", keep=1).measure_write_seconds(1000) > 0
    assert not list((tmp_path / "checkpoints").iterdir())
