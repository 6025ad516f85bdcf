"""Files in a local folder, or at any URI that pyarrow reaches. Each appears whole or not at all."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pyarrow import fs

from vrec.errors import VrecError
from vrec_platform.locations import storage_location
from vrec_platform.records import FORMAT

_MAX_PENDING_UPLOAD_BYTES = 80 * 2**20  # Eight of pyarrow's S3 parts, which it uploads in parallel.

type Chunks = Iterable[bytes | memoryview]


class StorageError(VrecError):
    """The store cannot be read or written."""


class Storage:
    def __init__(self, location: str | Path | None = None) -> None:
        """By default, the store that `VREC_STORAGE` names."""
        self.location = storage_location(location)
        with self.translate_errors("open"):
            self.filesystem, self.root = fs.FileSystem.from_uri(self.location)

    @property
    def is_local(self) -> bool:
        return self.filesystem.type_name == "local"

    def open(self, name: str) -> Any:
        """Return a seekable binary file, which the caller closes."""
        with self.translate_errors("read"):
            return self.filesystem.open_input_file(f"{self.root}/{name}")

    def read(self, name: str) -> bytes:
        with self.translate_errors("read"), self.open(name) as stream:
            return stream.read()

    def write(self, name: str, contents: bytes | Chunks) -> None:
        """Write `contents`, or stream it if it is an iterable of chunks."""
        path, chunks = f"{self.root}/{name}", [contents] if isinstance(contents, bytes) else contents
        with self.translate_errors("write to"):
            if self.is_local:
                write_atomically(Path(path).parent, chunks, lambda: Path(path).name)
            else:
                self._upload(path, chunks)

    def exists(self, name: str) -> bool:
        with self.translate_errors("read"):
            return self.filesystem.get_file_info(f"{self.root}/{name}").is_file

    def listing(self, folder: str) -> list[fs.FileInfo]:
        with self.translate_errors("read"):
            return self.filesystem.get_file_info(
                fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True)
            )

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self.translate_errors("delete from"):
            self.filesystem.delete_file(f"{self.root}/{name}")

    def _upload(self, path: str, chunks: Chunks) -> None:
        stream = self.filesystem.open_output_stream(path)
        try:
            pending_bytes = 0
            for chunk in chunks:
                pending_bytes += stream.write(chunk)
                if pending_bytes >= _MAX_PENDING_UPLOAD_BYTES:
                    stream.flush()  # Otherwise pyarrow queues the entire file in memory.
                    pending_bytes = 0
        except BaseException:
            # pyarrow cannot abort an upload, and even its destructor publishes the truncated object.
            with suppress(OSError):
                stream.close()
                self.filesystem.delete_file(path)
            raise
        stream.close()

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Convert I/O errors other than `FileNotFoundError` to `StorageError`."""
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            raise StorageError(
                f"VREC_STORAGE: cannot {action} the store ({error}). Check its name, free space and "
                "permissions, then run the same command again; finished work is kept."
            ) from error


def require_known_format(found: int, where: str) -> None:
    if found > FORMAT:
        raise StorageError(f"{where} has format {found}, and this vrec reads up to {FORMAT}. Upgrade vrec.")


def create_temporary_name() -> str:
    """Return a unique file name that `vrec clean` deletes if a crash leaves the file behind."""
    return f".{uuid.uuid4().hex}.partial"


def write_atomically(directory: Path, chunks: Chunks, get_name: Callable[[], str]) -> None:
    """Write a temporary file, then rename it. `get_name` is called last, so it may depend on the contents."""
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / create_temporary_name()
    try:
        with temporary_path.open("wb") as stream:
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(directory / get_name())
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_temporary_file_errors() -> Iterator[None]:
    """Convert I/O errors on the node's temporary directory to `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"TMPDIR: cannot write a temporary file in {tempfile.gettempdir()} ({error}). Free space there, "
            "or set TMPDIR to a larger local disk, then run the same command again."
        ) from error
