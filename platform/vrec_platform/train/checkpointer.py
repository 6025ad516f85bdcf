"""Saving and restoring a trainer's state across ranks. Only rank 0 writes to the store."""

import time

import torch.distributed as dist
from torch import nn

from vrec_platform.tensor_file import read_chunks
from vrec_platform.train.checkpoint_timer import CheckpointTimer
from vrec_platform.train.checkpoints import Checkpoint, Checkpoints, Position
from vrec_platform.train.host_group import all_gather_values, synchronize_storage_errors
from vrec_platform.train.sharded_state import MOMENTS, ShardedState
from vrec_platform.train.weights_snapshot import WeightsSnapshot


class Checkpointer:
    """Owns the best epoch's weights. They stay on each node's disk until a checkpoint needs them.

    Every method that reads or writes is collective, and returns only when all ranks have finished.
    """

    def __init__(self, checkpoints: Checkpoints, min_interval_seconds: float) -> None:
        self._checkpoints = checkpoints
        self._timer = CheckpointTimer(min_interval_seconds, checkpoints.measure_write_seconds)
        self._restored_checkpoint: Checkpoint | None = None
        self.best_weights: WeightsSnapshot | None = None

    def restore_weights(self, model: nn.Module) -> Position:
        """Load the latest checkpoint that all ranks can read into `model`, before DeepSpeed wraps it.

        Returns the checkpoint's position, or the initial position if there is no checkpoint.
        """
        self._restored_checkpoint = checkpoint = self._open_latest()
        if checkpoint is None:
            return Position()
        if checkpoint.best_weights_file is not None:
            self.best_weights = WeightsSnapshot.from_chunks(self._checkpoints.read_best_weights(checkpoint))
        with synchronize_storage_errors(), self._checkpoints.store.translate_errors("read"):
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    checkpoint.reader.read_into(name, parameter)
        return checkpoint.position

    def restore_moments(self, state: ShardedState) -> None:
        """Load the moments of the checkpoint that `restore_weights` found, if any."""
        checkpoint, self._restored_checkpoint = self._restored_checkpoint, None
        if checkpoint is not None:
            translate_errors = self._checkpoints.store.translate_errors("read")
            with checkpoint.open_files, synchronize_storage_errors(), translate_errors:
                state.load_moments(checkpoint.reader, checkpoint.position.step)

    def replace_best_weights(self, snapshot: WeightsSnapshot, position: Position) -> None:
        if self.best_weights is not None:
            self.best_weights.close()
        self.best_weights, position.best_weights_name = snapshot, None

    def is_due(self, state: ShardedState, position: Position) -> bool:
        """Return whether it is time for a checkpoint. Not collective: call it on rank 0 only."""
        return self._timer.is_due(self._get_write_bytes(state, position))

    def save(self, state: ShardedState, position: Position) -> None:
        start_time = time.monotonic()
        with synchronize_storage_errors(), state.gather(0, include_moments=True) as tensors:
            if dist.get_rank() == 0:
                if position.best_weights_name and not self._checkpoints.store.exists(
                    position.best_weights_name
                ):
                    position.best_weights_name = None  # A concurrent run of the same stage deleted them.
                byte_count = self._get_write_bytes(state, position)
                if self.best_weights is not None and position.best_weights_name is None:
                    digest, chunks = self.best_weights.digest, read_chunks(self.best_weights.file)
                    position.best_weights_name = self._checkpoints.save_best_weights(
                        chunks, digest, position.step
                    )
                self._checkpoints.save(position, tensors)
                self._timer.record_write(byte_count, time.monotonic() - start_time)

    def close(self) -> None:
        if self.best_weights is not None:
            self.best_weights.close()

    def _get_write_bytes(self, state: ShardedState, position: Position) -> int:
        has_unsaved_best_weights = self.best_weights is not None and position.best_weights_name is None
        return (1 + len(MOMENTS) + has_unsaved_best_weights) * state.weight_bytes

    def _open_latest(self) -> Checkpoint | None:
        with synchronize_storage_errors():
            names = self._checkpoints.names() if dist.get_rank() == 0 else []
        for name in all_gather_values(names)[0]:
            with synchronize_storage_errors():
                checkpoint = self._checkpoints.open(name)
            if all(all_gather_values(checkpoint is not None)):
                return checkpoint
            if checkpoint is not None:
                checkpoint.open_files.close()
        return None
