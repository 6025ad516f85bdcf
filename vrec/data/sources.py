"""Finding the tables that `data.path` and `data.items` name, in each layout that they may have."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import polars as pl

from vrec.data import demo
from vrec.data.examples import SPLITS
from vrec.data.files import File
from vrec.data.formats import Fields, Records, Sequences
from vrec.data.settings import DEMO, LOG_ONLY, ColumnSettings, DataSettings, is_uri
from vrec.data.tables import BLOCK_BYTES, Column, Table
from vrec.errors import DataError, SettingError

type Parts = Mapping[str, pl.DataFrame]
type Fetch = Callable[[str, str], Path]
"""Given a setting's name and its URI, a local copy."""

NAMES = {
    "user": ("user_id", "user", "reviewerID", "customer_id", "customer", "uid"),
    "item": (
        "item_id",
        "item",
        "parent_asin",
        "asin",
        "movie_id",
        "book_id",
        "video_id",
        "product_id",
        "sku",
    ),
    "time": (
        *("timestamp", "time", "unixReviewTime", "date_added"),
        *("datetime", "date", "event_time", "created_at", "ts", "order"),
    ),
    "rating": ("rating", "overall", "stars"),
    "title": ("title", "item_title", "movie_title", "product_title", "name", "item_name", "product_name"),
    "category": ("category", "categories", "genre", "genres", "class"),
}
_ROW_COLUMNS = {
    "history": Column(["history_item_id"]),
    "target": Column(["item_id"]),
    "user": Column(NAMES["user"], required=False),
    **{name: Column([name], required=False) for name in ("history_timestamp", "timestamp")},
    **{name: Column([name], required=False) for name in ("item_asins", "item_asin")},
}
# A log's name, and how the name of its item table begins. The first that finds a file counts.
_COMPANIONS = {
    r"(?:reviews_)?(.+?)(?:_5)?\.jsonl?": r"meta_\1.json",
    r"goodreads_interactions(.*)\.json": r"goodreads_books\1.json",
    r"(.+)_pairs\.[ct]sv": r"\1_titles.",
    r"ratings\.(csv|dat)": r"movies.\1",
    r"u\.data": "u.item",
    r"(.+)\.inter": r"\1.item",
    r"(?!items\.).+": "items.",
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".dat", ".data", ".inter")


@dataclass(frozen=True)
class Source:
    tables: Mapping[str, Table]  # `items`, and either `events` or each split's rows; none for the demo data

    @property
    def is_split(self) -> bool:
        return "train" in self.tables

    @property
    def has_clock(self) -> bool:
        """Whether different users' events can be put in order."""
        return "events" not in self.tables or not isinstance(self.tables["events"].format, Sequences)

    @property
    def publisher(self) -> Literal["amazon", "goodreads"] | None:
        """Their metadata lists far more items than their logs use, and some of them twice."""
        if "events" not in self.tables or not isinstance(items := self.tables["items"].format, Records):
            return None
        keys = {*self.tables["events"].format.header, *items.header}
        if {"reviewerID", "parent_asin"} & keys or ("asin" in keys and items.file.name.startswith("meta_")):
            return "amazon"
        return "goodreads" if {"is_read", "popular_shelves"} & keys else None

    @property
    def may_have_categories(self) -> bool:
        return not self.tables or self.tables["items"].heading("category") is not None

    def read(self, block_bytes: int = BLOCK_BYTES) -> Parts:
        """Every table, in this process."""
        return {part: table.read(block_bytes) for part, table in self.tables.items()} or demo.generate()


def locate(settings: DataSettings, fetch: Fetch | None = None) -> Source:
    """Find the files and try their first rows, so that most mistakes show before any long work."""
    if settings.path == DEMO:
        if settings.items is not None:
            raise DataError(
                f"data.items: data.path is {DEMO!r}, which has its own items. Set data.path as well."
            )
        return Source({})
    given = _existing("data.path", settings.path, settings, fetch)
    listed = None if settings.items is None else _items_file(settings.items, settings, fetch)
    holds_many = given.is_zip or given.path.is_dir()
    files = given.contents() if holds_many else []
    if any(file.place.parent.name in SPLITS and file.place.parent != given.place for file in files):
        tables = _split_tables(given, files, listed, settings)
    else:
        log = _only_log(given, files, listed) if holds_many else given
        tables = _log_tables(log, listed or _companion(log, files or _siblings(log)), settings)
    for table in tables.values():
        table.sample()
    source = Source(tables)
    if not source.has_clock and (settings.split == "time" or settings.since or settings.until):
        raise SettingError(
            f"data.split, data.since and data.until need times, and {settings.path} only orders each user's "
            "items. Leave them unset, or use a file with times."
        )
    return source


def _log_tables(log: File, items: File, settings: DataSettings) -> dict[str, Table]:
    wanted = ["user", "item", "time", *([] if settings.min_rating is None else ["rating"])]
    columns = {name: _column(name, settings.columns) for name in wanted}
    events = Table.of(log, columns)
    return {
        "events": events,
        "items": Table.of(items, _item_columns(settings.columns, events.heading("item"))),
    }


def _split_tables(
    folder: File, files: list[File], items: File | None, settings: DataSettings
) -> dict[str, Table]:
    """The format of D3, LatentR3 and VRec: train/, valid/ and test/ hold one table of rows each."""
    for name in LOG_ONLY:
        if getattr(settings, name) != DataSettings.model_fields[name].default:
            raise SettingError(f"data.{name} needs a log, and {folder} is split already. Leave it unset.")

    def only_file(part: str) -> File:
        found = [file for file in files if file.place.parent.name == part]
        if len(found) != 1:
            raise folder.error(
                f"must hold exactly one file in {part}/, and holds {len(found)}. A split folder has train/, "
                "valid/ and test/, and either info/ or data.items."
            )
        return found[0]

    tables = {split: Table.of(only_file(split), _ROW_COLUMNS) for split in SPLITS}
    if items is None:
        info = Fields(only_file("info").decodable(), ["title", "item"], "\t", free=0)
        return tables | {"items": Table.of(info.file, _item_columns(ColumnSettings()), info)}
    return tables | {"items": Table.of(items, _item_columns(settings.columns))}


def _column(name: str, mapped: ColumnSettings, *, required: bool = True) -> Column:
    chosen = getattr(mapped, name)
    return Column([chosen] if chosen else NAMES[name], required or bool(chosen), key=name)


def _item_columns(mapped: ColumnSettings, as_in_the_log: str | None = None) -> dict[str, Column]:
    usual = dict.fromkeys(filter(None, (as_in_the_log, *NAMES["item"], "id")))
    return {
        "item": Column([mapped.id] if mapped.id else list(usual), key="id"),
        "title": _column("title", mapped),
        "category": _column("category", mapped, required=False),
    }


def _existing(setting: str, name: str, settings: DataSettings, fetch: Fetch | None) -> File:
    path = fetch(setting, name) if fetch and is_uri(name) else Path(name).expanduser().absolute()
    if not path.exists():
        raise DataError(
            f"{setting}: {name} does not exist (looked for {path}), or you may not open its folder. "
            "Name a file or a folder."
        )
    return File(setting, path, encoding=settings.encoding)


def _items_file(name: str, settings: DataSettings, fetch: Fetch | None) -> File:
    file = _existing("data.items", name, settings, fetch)
    members = file.contents() if file.is_zip else [file]
    if file.path.is_dir() or len(members) != 1:
        raise file.error("is a folder, or a zip of several files. Name the one file that lists the items.")
    return members[0]


def _siblings(log: File) -> list[File]:
    return [replace(log, path=path) for path in sorted(log.path.parent.glob("*")) if path.is_file()]


def _companions(log: File, files: list[File]) -> list[File]:
    beside = [file for file in files if file.place.parent == log.place.parent]
    for pattern, template in _COMPANIONS.items():
        match = re.fullmatch(pattern, log.name)
        if match and (found := [file for file in beside if file.name.startswith(match.expand(template))]):
            return found
    return []


def _companion(log: File, files: list[File]) -> File:
    found = _companions(log, files)
    if len(found) != 1:
        names = (
            f"could be any of {', '.join(file.place.name for file in found)}" if found else "is not beside it"
        )
        raise DataError(
            f"data.items is not set, and the item table of {log} {names}. Name a table of ids and titles."
        )
    return replace(found[0], setting="data.items")


def _only_log(folder: File, files: list[File], items: File | None) -> File:
    tables = [file for file in files if file.name.endswith(_TABLE_SUFFIXES) and str(file) != str(items)]
    logs = [file for file in tables if _companions(file, files)] or tables
    if len(logs) != 1:
        names = ", ".join(file.place.name for file in logs[:10]) or "none"
        raise folder.error(
            f"must hold one log, or train/, valid/ and test/. Tables found: {names}. Name the log itself."
        )
    return logs[0]
