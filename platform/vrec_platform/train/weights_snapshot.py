"""Complete weights in a temporary file on each node, in place of a copy in each rank's memory."""

import hashlib
import socket
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self

import torch.distributed as dist

from vrec.tensors import Tensors
from vrec_platform.storage import translate_temporary_file_errors
from vrec_platform.tensor_file import map_tensors, read_chunks, serialize_tensors
from vrec_platform.train.host_group import all_gather_values, synchronize_storage_errors
from vrec_platform.train.sharded_state import ShardedState


class WeightsSnapshot:
    """A safetensors file that a node's ranks share. It is unlinked, so even a killed worker leaves nothing.

    The constructors are collective.
    """

    def __init__(self) -> None:
        """Open an empty file on every rank. The lowest rank that can reach a file is its writer."""
        self._writer_ranks: list[int] = []
        file: IO[bytes] | None = None
        while not all(is_open := all_gather_values(file is not None)):
            self._writer_ranks.append(writer_rank := is_open.index(False))
            path = ""
            with synchronize_storage_errors(), translate_temporary_file_errors():
                if dist.get_rank() == writer_rank:
                    file = tempfile.NamedTemporaryFile(prefix="vrec-weights-", delete=False)  # noqa: SIM115
                    path = file.name
            hostname, shared_path = all_gather_values((socket.gethostname(), path))[writer_rank]
            if file is None and hostname == socket.gethostname():
                with suppress(FileNotFoundError):  # Containers may share a hostname but no directory.
                    file = Path(shared_path).open("rb")  # noqa: SIM115
            all_gather_values(None)  # Every rank has tried to open the file.
            if path:
                Path(path).unlink()
        assert file is not None
        self.file = file

    @classmethod
    def from_state(cls, state: ShardedState) -> Self:
        """Gather the current master weights."""
        snapshot = cls()
        for rank in snapshot._writer_ranks:
            with synchronize_storage_errors(), state.gather(rank, include_moments=False) as tensors:
                if rank == dist.get_rank():
                    snapshot._write(serialize_tensors(tensors))
        return snapshot

    @classmethod
    def from_chunks(cls, chunks: Iterable[bytes]) -> Self:
        """Copy a file. Only one rank of each node consumes `chunks`."""
        snapshot = cls()
        with synchronize_storage_errors():
            if dist.get_rank() in snapshot._writer_ranks:
                snapshot._write(chunks)
        return snapshot

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for chunk in read_chunks(self.file):
            digest.update(chunk)
        return digest.hexdigest()[:32]

    def map_tensors(self) -> Tensors:
        """Return the weights, memory-mapped. They stay valid after `close`."""
        return map_tensors(self.file)

    def close(self) -> None:
        self.file.close()

    def _write(self, chunks: Iterable[bytes | memoryview]) -> None:
        with translate_temporary_file_errors():
            self.file.writelines(chunks)
            self.file.flush()
