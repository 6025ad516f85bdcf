"""Local copies of the files that `data.path` and `data.items` name by URI."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from pyarrow import fs
from rich import progress as bars
from rich.console import Console

from vrec.data.files import File
from vrec.errors import DataError
from vrec_platform.locations import local_folder

_PATIENCE_SECONDS = 60
_CHUNK_BYTES = 2**20


def fetch(setting: str, uri: str) -> Path:
    """A web address is fetched once. An object store is asked for the object's size and date each time."""
    address = urlsplit(uri)
    name = PurePosixPath(unquote(address.path)).name
    if address.scheme == "file":
        return Path(unquote(address.path))
    if name in ("", ".."):
        raise DataError(f"{setting}: {uri} names no file. Give the address of a log or a zip.")
    try:
        version = "" if address.scheme in ("http", "https") else _version(uri)
        folder = local_folder() / "downloads" / hashlib.sha256((uri + version).encode()).hexdigest()[:16]
        if not (folder / name).is_file():
            _download(setting, uri, folder / name)
    except (OSError, ValueError, urllib3.exceptions.HTTPError, DataError) as error:
        raise DataError(
            f"{setting}: cannot download {uri} ({error}). Nothing was kept. Run again, or download it "
            "yourself and give its path."
        ) from None
    return folder / name


def _version(uri: str) -> str:
    filesystem, path = fs.FileSystem.from_uri(uri)
    info = filesystem.get_file_info(path)
    if not info.is_file:
        raise OSError("no such file; a folder must be zipped")
    return f"{info.size} {info.mtime_ns}"


def _download(setting: str, uri: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    console = Console(file=sys.stderr, markup=False)
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        draft = Path(scratch) / "download"
        with _opened(uri) as (stream, size), draft.open("wb") as copy:
            console.print(f"Downloading {target.name}")
            with bars.Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=size)
                while chunk := stream.read(_CHUNK_BYTES):
                    bar.advance(task, copy.write(chunk))
        draft = draft.rename(draft.with_name(target.name))
        _require_whole(File(setting, draft), size)
        draft.replace(target)


@contextmanager
def _opened(uri: str) -> Iterator[tuple[Any, int | None]]:
    """The stream, and its size if that is known. A web stream fails if it ends before that."""
    if urlsplit(uri).scheme in ("http", "https"):
        as_it_is = {"Accept-Encoding": "identity"}
        with requests.get(uri, headers=as_it_is, stream=True, timeout=_PATIENCE_SECONDS) as response:
            if not response.ok:
                raise OSError(f"the server answered {response.status_code} {response.reason}")
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise OSError("the server sent a web page")
            # Some servers compress all the same, and some call a .gz file's own compression an encoding.
            response.raw.decode_content = not urlsplit(uri).path.endswith(".gz")
            yield response.raw, int(response.headers.get("Content-Length", 0)) or None
    else:
        filesystem, path = fs.FileSystem.from_uri(uri)
        with filesystem.open_input_file(path) as stream:
            yield stream, stream.size()


def _require_whole(file: File, size: int | None) -> None:
    """Where no size was announced, only an archive's own ending can tell."""
    file.opening(1)  # refuses an error message under an archive's name
    if file.is_zip:
        file.contents()
    elif size is None:
        with file.open() as stream, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(stream, nowhere)
