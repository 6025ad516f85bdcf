"""File formats. Each cuts a file into blocks, in order, and parses any block on its own into text."""

import ast
import csv
import io
import json
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, dropwhile, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import polars as pl

from vrec.data.files import MAX_LINE_CHARACTERS, File

LINE = "line"
LIST_SEPARATOR = "|"
_FIRST_LINES = 100
_CHARACTERS_TO_SNIFF = 1_000_000
_BYTES_FOR_A_ROW = 200  # of the Python objects that hold it for a while
_DELIMITERS = ",;\t|"
_MOVIELENS: dict[str, tuple[list[str], str, int | None]] = {
    "ratings.dat": (["user", "item", "rating", "timestamp"], "::", None),
    "movies.dat": (["item", "title", "genres"], "::", 1),
    "u.data": (["user", "item", "rating", "timestamp"], "\t", None),
    "u.item": (["item", "title"], "|", None),
}


@dataclass(frozen=True)
class Block:
    line: int  # its first
    data: bytes


@dataclass(frozen=True)
class Format(ABC):
    file: File
    header: list[str]

    @abstractmethod
    def blocks(self, columns: Sequence[int], size: int) -> Iterator[Block]:
        """Of about `size` bytes each. `columns` are places in the header."""

    def parse(self, columns: Sequence[int], block: Block) -> pl.DataFrame:
        """Each row's LINE, then its `columns` as text."""
        return pl.read_ipc(block.data)


class _Lines(Format):
    """One record to a line, so that a block is just some lines."""

    def blocks(self, columns: Sequence[int], size: int) -> Iterator[Block]:
        first, lines, length = 1, [], 0
        for line in self.file.lines():
            lines.append(line)
            length += len(line)
            if length >= size:
                yield Block(first, "".join(lines).encode())
                first, lines, length = first + len(lines), [], 0
        yield Block(first, "".join(lines).encode())

    def parse(self, columns: Sequence[int], block: Block) -> pl.DataFrame:
        lines = enumerate(block.data.decode().split("\n"), start=block.line)
        rows = [(n, *row) for n, line in lines if line.strip() for row in self._rows(line, n, columns)]
        return _frame(rows, len(columns))

    @abstractmethod
    def _rows(self, line: str, number: int, columns: Sequence[int]) -> Iterable[Sequence[str | None]]: ...


class Records(_Lines):
    """JSON Lines or, as in Amazon's metadata of 2014, one Python literal to a line."""

    @staticmethod
    def of(file: File) -> Records:
        lines = enumerate(islice(file.lines(), 10 * _FIRST_LINES), start=1)
        return Records(file, list({key: None for n, x in lines if x.strip() for key in _record(x, n, file)}))

    def _rows(self, line: str, number: int, columns: Sequence[int]) -> Iterable[Sequence[str | None]]:
        record = _record(line, number, self.file)
        return [[_text(record.get(self.header[column])) for column in columns]]


@dataclass(frozen=True)
class Fields(_Lines):
    """No header and no quoting. The field `free`, if any, may itself hold the delimiter."""

    delimiter: str
    free: int | None = None

    def _rows(self, line: str, number: int, columns: Sequence[int]) -> Iterable[Sequence[str | None]]:
        fields = line.rstrip().split(self.delimiter)
        extra = len(fields) - len(self.header)
        if extra < 0:
            raise self.file.error(
                f"must hold {', '.join(self.header)}, with {self.delimiter!r} between.", number
            )
        if self.free is not None:
            fields[self.free : self.free + extra + 1] = [
                self.delimiter.join(fields[self.free :][: extra + 1])
            ]
        return [[fields[column] for column in columns]]


class Sequences(_Lines):
    """MicroLens's pairs: a user, a tab, then that user's items in order, with spaces between."""

    def _rows(self, line: str, number: int, columns: Sequence[int]) -> Iterable[Sequence[str | None]]:
        user, *items = line.split()
        rows = [(user, item, str(place)) for place, item in enumerate(items)] or [(user, "", "")]
        return [[row[column] for column in columns] for row in rows]


@dataclass(frozen=True)
class Delimited(Format):
    """CSV and its kin. A quoted value may span lines, so the file is parsed as it is cut."""

    skipped: int = 0  # lines above the header
    dialect: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(file: File, is_header: Callable[[list[str]], bool]) -> Delimited:
        first = list(islice(file.lines(), _FIRST_LINES))
        filled = [place for place, line in enumerate(first) if line.strip()]
        if not filled:
            raise file.error("is empty.")
        skipped = next((n for n in filled if is_header(re.split(f"[{_DELIMITERS}]", first[n]))), filled[0])
        # RecBole's atomic files have no quoting.
        atomic = file.name.endswith((".inter", ".item"))
        dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if atomic else _sniffed(file, skipped)
        header = next(Delimited(file, [], skipped, dialect)._records())[1]
        while header and not header[-1].strip():
            header.pop()
        return Delimited(file, header, skipped, dialect)

    def blocks(self, columns: Sequence[int], size: int) -> Iterator[Block]:
        for chunk in batched(self._rows(columns), 1 + size // _BYTES_FOR_A_ROW, strict=False):
            yield Block(chunk[0][0], packed(_frame(chunk, len(columns))))

    def _rows(self, columns: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        width, wanted, short = len(self.header), itemgetter(*columns), 0
        for line, row in islice(self._records(), 1, None):
            if row == self.header or not any(map(str.strip, row)):  # files that were joined repeat the header
                continue
            # Two short lines that make one row are a value with a line break, and not two rows.
            if len(row) != width and (
                short + len(row) == width + 1 > len(row) or any(map(str.strip, row[width:]))
            ):
                raise self.file.error(
                    f"has {len(row)} values, and the header {width}. Put quotes around a value that holds "
                    f"{self.dialect['delimiter']!r} or a line break.",
                    line,
                )
            short = len(row) if len(row) < width else 0
            yield line, *wanted(row + [""] * (width - short) if short else row)

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
        lines = islice(self.file.lines(), self.skipped, None)
        reader, line = csv.reader(lines, strict=True, skipinitialspace=True, **self.dialect), self.skipped + 1
        try:
            for row in reader:
                yield line, row
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            raise self.file.error(
                f'has a stray quote ({error}). Put the value in quotes, and write "" for a quote inside it.',
                line,
            ) from None


class Parquet(Format):
    @staticmethod
    def of(file: File) -> Parquet:
        return Parquet(file, next(Parquet(file, [])._batches(None, 1), pl.DataFrame()).columns)

    def blocks(self, columns: Sequence[int], size: int) -> Iterator[Block]:
        line, names = 1, [self.header[column] for column in columns]
        for batch in self._batches(names, 1 + size // _BYTES_FOR_A_ROW):
            texts = [self._as_text(batch[name]).alias(str(place)) for place, name in enumerate(names)]
            yield Block(line, packed(pl.DataFrame(texts).with_row_index(LINE, line)))
            line += len(batch)

    def _batches(self, names: list[str] | None, rows: int) -> Iterator[pl.DataFrame]:
        import pyarrow.parquet

        with self.file.open() as stream:
            try:
                yield from map(
                    pl.DataFrame, pyarrow.parquet.ParquetFile(stream).iter_batches(rows, columns=names)
                )
            except pyarrow.ArrowException as error:
                raise self.file.error(f"is not a whole Parquet file ({error}).") from None

    def _as_text(self, column: pl.Series) -> pl.Series:
        try:
            if column.dtype == pl.List:
                return column.cast(pl.List(pl.String)).list.join(LIST_SEPARATOR)
            if column.dtype.is_float():  # pandas makes floats of whole numbers that have gaps
                return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
            return column.cast(pl.String)
        except pl.exceptions.PolarsError:
            raise self.file.error(
                f"has {column.dtype} in column {column.name!r}. Store text there."
            ) from None


def format_of(file: File, is_header: Callable[[list[str]], bool]) -> Format:
    """By a publisher's name for the file, or else by how it opens."""
    if file.name in _MOVIELENS:
        return Fields(file.decodable("latin-1"), *_MOVIELENS[file.name])
    if (opening := file.opening(4)) == b"PAR1":
        return Parquet.of(file)
    if opening in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise file.error("is a workbook or an archive. Save the table as CSV, or give a zip its suffix.")
    file = file.decodable()
    first = next((line.strip() for line in islice(file.lines(), _FIRST_LINES) if line.strip()), "")
    if first.startswith(("{", "[{")) or first == "[":
        return Records.of(file)
    if re.fullmatch(r"\d+\t\d+( \d+)*", first) and "pairs" in file.name:
        return Sequences(file, ["user", "item", "order"])
    return Delimited.of(file, is_header)


def packed(table: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.write_ipc(buffer, compat_level=pl.CompatLevel.oldest())  # which leaves out what no row points to
    return buffer.getvalue()


def _frame(rows: Sequence[Any], width: int) -> pl.DataFrame:
    schema = {LINE: pl.UInt32} | {str(place): pl.String for place in range(width)}
    return pl.DataFrame(dict(zip(schema, zip(*rows, strict=True), strict=False)) or None, schema)


def _sniffed(file: File, skipped: int) -> dict[str, Any]:
    """The dialect that DuckDB finds from the header on, in the `csv` module's terms."""
    import duckdb

    rest = filter(str.strip, islice(file.lines(), skipped, None))
    lines, length, quotes = [next(rest)], 0, 0
    # Only its quotes, wherever they begin, tell whether a tab-separated file has quoting.
    for line in dropwhile(lambda line: '"' not in line and "\t" in lines[0], rest):
        lines.append(line)
        length, quotes = length + len(line), quotes + line.count('"')
        if length > _CHARACTERS_TO_SNIFF * (1 + quotes % 2):  # not in the middle of a quoted value
            break
    # Values are full of other delimiters, and a header seldom is.
    in_header = [delimiter for delimiter in _DELIMITERS if delimiter in lines[0]]
    options = {"delim": in_header[0]} if len(in_header) == 1 else {}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        (sample := Path(folder) / "sample.csv").write_text("".join(lines), "utf-8")
        query = f"""select "Delimiter", "Quote", "Escape" from sniff_csv($file,
            {"delim = $delim," * len(options)} header = true, skip = 0, all_varchar = true, comment = '',
            ignore_errors = true, max_line_size = {4 * MAX_LINE_CHARACTERS})"""
        try:
            delimiter, quote, escape = database.execute(query, options | {"file": str(sample)}).fetchall()[0]
        except duckdb.Error:
            raise file.error("is not a table. It must be CSV, TSV, JSON Lines or Parquet.") from None
    plain = delimiter == "\t" and quotes and quote != '"'
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        "escapechar": "\\" if escape == "\\" else None,
    }


# Numbers stay as they were written.
_decode_json = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode


def _record(line: str, number: int, file: File) -> dict[str, Any]:
    try:
        record = ast.literal_eval(line) if line.startswith("{'") else _decode_json(line)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        record = None
    if not isinstance(record, dict):
        raise file.error(f"is not one JSON object: {line[:60].strip()!r}. Write one to a line.", number)
    return record


def _text(value: Any) -> str | None:
    """A list is joined; of a list of lists, the first."""
    if value is None or (isinstance(value, str) and value.isascii()):
        return value
    if isinstance(value, list):
        value = value[0] if value and isinstance(value[0], list) else value
        return LIST_SEPARATOR.join(filter(None, map(_text, value)))
    return str(value).encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
