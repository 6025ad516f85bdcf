"""The checkpoint files of an unfinished stage, from which any worker count and ZeRO stage can resume.

LABEL-STEP.safetensors                weights and moments, with the position in the metadata
LABEL-best_DIGEST_STEP.safetensors    the best epoch's weights, shared by the checkpoints that name it
"""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from vrec_platform.records import FORMAT, Measurement
from vrec_platform.storage import Chunks, Storage, create_temporary_name, require_known_format
from vrec_platform.tensor_file import TensorFileReader, TensorSources, read_chunks, serialize_tensors


class Position(BaseModel):
    """Where a stage stands. Row order and dropout follow from the seed and `step`, so they need no state."""

    format: int = FORMAT
    step: int = 0  # updates done
    epoch: int = 0  # epochs validated
    best_epoch: int = 0
    best_score: float | None = None
    best_weights_name: str | None = None  # in the store, once a checkpoint has written them
    best_values: dict[str, float] = {}
    history: list[Measurement] = []


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's open files. No tensor has been read."""

    position: Position
    reader: TensorFileReader
    best_weights_file: Any | None
    open_files: ExitStack


@dataclass(frozen=True)
class Checkpoints:
    """Those of one stage."""

    store: Storage
    label: str
    keep: int

    def save(self, position: Position, tensors: TensorSources) -> None:
        """Stream a checkpoint. Then delete every file that the `keep` latest checkpoints do not need."""
        chunks = serialize_tensors(tensors, {"position": position.model_dump_json()})
        self.store.write(f"checkpoints/{self.label}-{position.step:010}.safetensors", chunks)
        names = self.names()
        required_names = {position.best_weights_name}
        for name in names[: self.keep]:
            if checkpoint := self.open(name):
                checkpoint.open_files.close()
                required_names.add(checkpoint.position.best_weights_name)
        for name in [*names[self.keep :], *set(self._list_files("best_")) - required_names]:
            self.store.delete(name)

    def save_best_weights(self, chunks: Chunks, digest: str, step: int) -> str:
        """Write the best weights, and return their name. Concurrent runs may have different `digest`s."""
        name = f"checkpoints/{self.label}-best_{digest}_{step:010}.safetensors"
        self.store.write(name, chunks)
        return name

    def names(self) -> list[str]:
        """The latest first."""
        return sorted((name for name in self._list_files("") if "-best_" not in name), reverse=True)

    def open(self, name: str) -> Checkpoint | None:
        """Return the checkpoint, or None if it or its best weights are missing or corrupt."""
        with ExitStack() as open_files, self.store.translate_errors("read"):
            try:
                reader = TensorFileReader(open_files.enter_context(closing(self.store.open(name))))
                position = Position.model_validate_json(reader.metadata.get("position", ""))
                require_known_format(position.format, name)
                best_weights_file = None
                if position.best_weights_name:
                    best_weights_file = self.store.open(position.best_weights_name)
                    TensorFileReader(open_files.enter_context(closing(best_weights_file)))  # Checks the size.
            except (FileNotFoundError, ValueError) as error:
                logging.getLogger(__name__).warning("Skipping %s: %s", name, error)
                return None
            return Checkpoint(position, reader, best_weights_file, open_files.pop_all())

    def read_best_weights(self, checkpoint: Checkpoint) -> Iterator[bytes]:
        assert checkpoint.best_weights_file is not None
        with self.store.translate_errors("read"):
            yield from read_chunks(checkpoint.best_weights_file)

    def measure_write_seconds(self, byte_count: int) -> float:
        """Time a write of `byte_count` incompressible bytes to the store, and delete them."""
        name, contents = f"checkpoints/{create_temporary_name()}", os.urandom(byte_count)
        start_time = time.monotonic()
        self.store.write(name, contents)
        seconds = time.monotonic() - start_time
        self.store.delete(name)
        return seconds

    def clear(self) -> None:
        for name in self._list_files(""):
            self.store.delete(name)

    def _list_files(self, prefix: str) -> list[str]:
        names = [file.base_name for file in self.store.listing("checkpoints")]
        return [f"checkpoints/{name}" for name in names if name.startswith(f"{self.label}-{prefix}")]
