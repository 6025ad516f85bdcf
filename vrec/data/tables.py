"""The columns that are wanted from a file, found by name and read as trimmed text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from vrec.data.files import File
from vrec.data.formats import LINE, Block, Format, format_of

BLOCK_BYTES = 16 * 2**20
_SAMPLE_BYTES = 20_000


@dataclass(frozen=True)
class Column:
    names: Sequence[str]  # that it may go by, best first
    required: bool = True
    key: str | None = None  # in data.columns

    def place_in(self, header: Sequence[str]) -> int | None:
        spellings = [_plain(name) for name in header]
        return next((spellings.index(name) for name in map(_plain, self.names) if name in spellings), None)


@dataclass(frozen=True)
class Table:
    format: Format
    places: dict[str, int | None]  # in the header, of each wanted column

    @staticmethod
    def of(file: File, columns: Mapping[str, Column], format: Format | None = None) -> Table:
        required = {name: column for name, column in columns.items() if column.required}
        format = format or format_of(
            file, lambda line: all(column.place_in(line) is not None for column in required.values())
        )
        places = {name: column.place_in(format.header) for name, column in columns.items()}
        for name, column in required.items():
            if places[name] is None:
                mapping = f", or set data.columns.{column.key}" if column.key else ""
                raise file.error(
                    f"has no {name} column. Name it one of: {', '.join(column.names)}{mapping}. "
                    f"Found: {', '.join(format.header)[:300]!r}"
                )
        spellings = [_plain(name) for name in format.header]
        for place in places.values():
            if place is not None and spellings.count(spellings[place]) > 1:
                raise file.error(f"has two columns named like {format.header[place]!r}. Rename one.")
        return Table(format, places)

    @property
    def file(self) -> File:
        return self.format.file

    def heading(self, column: str) -> str | None:
        """The file's own name for `column`, if it has it."""
        place = self.places.get(column)
        return None if place is None else self.format.header[place].strip()

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[Block]:
        return self.format.blocks(list(self._found.values()), size)

    def parse(self, block: Block) -> pl.DataFrame:
        """LINE and the wanted columns. An empty or absent value is null."""
        table = self.format.parse(list(self._found.values()), block)
        table.columns = [LINE, *self._found]
        absent = {name: pl.lit(None, pl.String) for name in self.places if name not in self._found}
        return table.with_columns(pl.exclude(LINE).str.strip_chars().replace("", None), **absent)

    def joined(self, parsed: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """Parsed blocks, in any order, as one table in the file's."""
        blocks = sorted((block for block in parsed if len(block)), key=lambda block: block[LINE][0])
        if not blocks:
            raise self.file.error("has no rows.")
        return pl.concat(blocks)

    def read(self, size: int = BLOCK_BYTES) -> pl.DataFrame:
        return self.joined(map(self.parse, self.blocks(size)))

    def sample(self) -> pl.DataFrame:
        """Its first rows."""
        return self.joined(
            [next((b for b in map(self.parse, self.blocks(_SAMPLE_BYTES)) if len(b)), pl.DataFrame())]
        )

    def require(self, table: pl.DataFrame, valid: pl.Expr | pl.Series, problem: str) -> None:
        """Refuse `table` unless every row is `valid`. `problem` may name a column in {braces}."""
        invalid = table.filter(~valid.fill_null(False))
        if len(invalid):
            first = {k: v[:80] if isinstance(v, str) else v for k, v in invalid.row(0, named=True).items()}
            others = f" Other lines like it: {len(invalid) - 1:,}." if len(invalid) > 1 else ""
            raise self.file.error(f"has {problem.format(**first)}{others}", int(first[LINE]))

    @property
    def _found(self) -> dict[str, int]:
        return {name: place for name, place in self.places.items() if place is not None}


def _plain(name: str) -> str:
    """`Item ID`, `item_id`, `itemId` and RecBole's `item_id:token` are one name."""
    return re.sub(r":(token|float)(_seq)?\W*$|[\W_]", "", str(name)).casefold()
