"""The stage store.

    blobs/<sha256>.<kind>       immutable files, named by their contents
    stages/<name>-<key>.json    a manifest, written last; a stage is finished when it exists
    checkpoints/                the state of unfinished stages
    runs/<id>.json              which of all these a run needs

Every file appears whole or not at all, and no blob is ever changed, so runs share a store without locks.
"""

import fcntl
import hashlib
import io
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import polars as pl

from vrec.data.dataset import as_catalogue, as_tensors
from vrec.methods.interface import Inputs
from vrec.tensors import Tensors
from vrec_platform.records import Record
from vrec_platform.storage import (
    Chunks,
    Storage,
    StorageError,
    require_known_format,
    translate_temporary_file_errors,
    write_atomically,
)
from vrec_platform.tensor_file import TensorSources, map_tensors, read_chunks, serialize_tensors


class Store(Storage):
    def find(self, name: str, key: str) -> Record | None:
        """The finished stage, if it and its files are here."""
        try:
            manifest = json.loads(self.read(manifest_name(name, key)))
        except FileNotFoundError:
            return None
        require_known_format(manifest["format"], self.location)
        record = Record(**manifest)
        return record if all(self.exists(f"blobs/{blob}") for blob in record.files.values()) else None

    def finish(self, record: Record) -> None:
        self.write(manifest_name(record.name, record.key), record.model_dump_json().encode())

    def put_tensors(self, tensors: TensorSources) -> str:
        """Stream `tensors` to a blob, and return its name. A `ChunkedTensor` is consumed lazily."""
        return self._put_chunks(serialize_tensors(tensors), "safetensors")

    def put_table(self, table: pl.DataFrame) -> str:
        buffer = io.BytesIO()
        table.rechunk().write_parquet(buffer)
        return self.put(buffer.getvalue(), "parquet")

    def tensors(self, blob: str) -> Tensors:
        """Return a stage's output, memory-mapped and copy-on-write, or a split's rows."""
        if blob.endswith(".parquet"):
            return as_tensors(self.table(blob))
        with self._open_local_blob(blob) if self.is_local else self._download(blob) as file:
            return map_tensors(file)

    def table(self, blob: str) -> pl.DataFrame:
        return pl.read_parquet(self.blob(blob))

    def inputs(self, blobs: Mapping[str, str]) -> Inputs:
        loaders = {name: partial(self.tensors, blob) for name, blob in blobs.items() if name != "items"}
        return Inputs(lambda: as_catalogue(self.table(blobs["items"])), loaders)

    def blob(self, blob: str) -> bytes:
        with self._translate_read_errors(blob):
            contents = self.read(f"blobs/{blob}")
        self._verify_digest(blob, hashlib.sha256(contents).hexdigest())
        return contents

    def address(self, blob: str) -> str:
        """The blob's path or URI, without the options of the store's URI, which may hold secrets."""
        scheme, separator, _ = self.location.partition("://")
        return f"{scheme + separator if separator else ''}{self.root}/blobs/{blob}"

    def put(self, contents: bytes, kind: str) -> str:
        blob = f"{hashlib.sha256(contents).hexdigest()}.{kind}"
        self.write(f"blobs/{blob}", contents)
        return blob

    def _put_chunks(self, chunks: Chunks, kind: str) -> str:
        digest = hashlib.sha256()

        def hash_chunks() -> Chunks:
            for chunk in chunks:
                digest.update(chunk)
                yield chunk

        def get_name() -> str:
            return f"{digest.hexdigest()}.{kind}"

        if self.is_local:
            with self.translate_errors("write to"):
                write_atomically(Path(self.root, "blobs"), hash_chunks(), get_name)
        else:  # An upload needs its name first, and pyarrow cannot rename an S3 object above 5 GB.
            with translate_temporary_file_errors(), tempfile.TemporaryFile() as file:
                file.writelines(hash_chunks())
                self.write(f"blobs/{get_name()}", read_chunks(file))
        return get_name()

    @contextmanager
    def _open_local_blob(self, blob: str) -> Iterator[IO[bytes]]:
        with self._translate_read_errors(blob), Path(self.root, "blobs", blob).open("rb") as file:
            self._verify_digest(blob, hashlib.file_digest(file, "sha256").hexdigest())
            yield file

    @contextmanager
    def _download(self, blob: str) -> Iterator[IO[bytes]]:
        """Yield a temporary copy of `blob`. A node's processes share one copy if their requests overlap."""
        path = Path(tempfile.gettempdir(), f"vrec-{os.getuid()}-{blob}")
        with (
            translate_temporary_file_errors(),
            os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file,
        ):
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if hashlib.file_digest(file, "sha256").hexdigest() != blob.partition(".")[0]:
                    file.seek(0)
                    file.truncate()
                    file.writelines(self._read_verified_chunks(blob))
                    file.flush()
                yield file
            finally:
                path.unlink(missing_ok=True)  # Processes that wait for the lock already have it open.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _read_verified_chunks(self, blob: str) -> Chunks:
        digest = hashlib.sha256()
        with self._translate_read_errors(blob), self.open(f"blobs/{blob}") as file:
            for chunk in read_chunks(file):
                digest.update(chunk)
                yield chunk
        self._verify_digest(blob, digest.hexdigest())

    def _verify_digest(self, blob: str, actual_digest: str) -> None:
        if actual_digest != blob.partition(".")[0]:
            raise StorageError(
                f"{self.address(blob)} is damaged. Delete it, and the next run computes it again."
            )

    @contextmanager
    def _translate_read_errors(self, blob: str) -> Iterator[None]:
        try:
            with self.translate_errors("read"):
                yield
        except FileNotFoundError:
            raise StorageError(
                f"{self.address(blob)} is missing. Set VREC_STORAGE to the run's store, "
                "which every machine must reach under the same name."
            ) from None


def manifest_name(name: str, key: str) -> str:
    return f"stages/{name}-{key}.json"
