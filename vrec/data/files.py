"""A user's file as bytes or as lines of text, whether it is plain, compressed or inside a zip."""

import codecs
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression

from vrec.errors import DataError

MAX_LINE_CHARACTERS = 16_000_000


@dataclass(frozen=True)
class File:
    setting: str  # the setting that named it, for messages
    path: Path
    member: str | None = None  # if `path` is a zip
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.path / (self.member or ""))

    @property
    def place(self) -> PurePosixPath:
        return PurePosixPath(self.member or self.path.as_posix())

    @property
    def name(self) -> str:
        """Without the suffix of its compression."""
        return self.place.stem if infer_compression(self.place.name) else self.place.name

    @property
    def is_zip(self) -> bool:
        return self.member is None and self.path.suffix.lower() == ".zip" and self.path.is_file()

    def contents(self) -> list[File]:
        """The files of this zip, or of this folder and the folders in it. Hidden ones are left out."""
        if self.is_zip:
            with self._explained(), zipfile.ZipFile(self.path) as archive:
                found = [replace(self, member=m.filename) for m in archive.infolist() if not m.is_dir()]
        else:
            paths = [*self.path.glob("*"), *self.path.glob("[!.]*/*")]
            found = [replace(self, path=path) for path in paths if path.is_file()]
        return sorted((file for file in found if not file.name.startswith((".", "~$"))), key=str)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._explained(), ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member is not None:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
            if compression := infer_compression(self.place.name):
                stream = stack.enter_context(compr[compression](stream, mode="rb"))
            yield stream

    def opening(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def decodable(self, usual: str | None = None) -> File:
        """One setting serves several files, so it, or the `usual` encoding, is for those not in UTF-8."""
        if not (other := self.encoding or usual):
            return self
        with self.open() as stream, suppress(UnicodeDecodeError):
            chunks = codecs.iterdecode(iter(partial(stream.read, 2**20), b""), "utf-8")
            if not any("\0" in chunk for chunk in chunks):
                return replace(self, encoding=None)
        return replace(self, encoding=other)

    def lines(self) -> Iterator[str]:
        """Each ends in \\n, however the file ends it."""
        wide = self.opening(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        marked = "utf-16" if wide else "utf-8-sig" if self.opening(3) == codecs.BOM_UTF8 else None
        with self.open() as stream:
            text = io.TextIOWrapper(stream, marked or self.encoding or "utf-8")
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise self.error(f"is over {MAX_LINE_CHARACTERS:,} characters long. Shorten it.", number)
                yield line

    def error(self, problem: str, line: int | None = None) -> DataError:
        return DataError(f"{self.setting}: {self}{'' if line is None else f', line {line},'} {problem}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            around = error.object[max(0, error.start - 20) : error.end + 20]
            raise self.error(
                f"is not {error.encoding.upper()} text, near {around!r}. Save it as UTF-8, or name its "
                "encoding, as in data.encoding=cp1252."
            ) from None
        except (
            OSError,
            EOFError,
            UnicodeError,
            RuntimeError,
            zlib.error,
            lzma.LZMAError,
            zipfile.BadZipFile,
            zstd.ZstdError,
        ) as error:
            raise self.error(f"cannot be read ({error}). Check that it is whole, and its suffix.") from None
