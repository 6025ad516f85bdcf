"""Filtering a log. Every event that goes is counted under its first reason."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

import polars as pl
from dateutil.relativedelta import relativedelta

from vrec.data.settings import DataSettings
from vrec.data.sources import Source
from vrec.data.tables import Table
from vrec.data.times import DAY, EARLIEST_CLOCK, day_of, days, parse_times
from vrec.errors import DataError

_WIDENING = relativedelta(months=3)
_MISSING_NUMBERS = ["NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "None"]  # never for ids
_REMEDIES = {
    "no_user": "lacks a user. Check data.columns.user",
    "no_item": "lacks an item. Check data.columns.item",
    "no_time": "lacks a time. Check data.columns.time",
    "no_title": "names an item without a title. Set data.items to a table that has titles",
    "unclean_title": "names an item whose title data.clean_titles drops. Set it to false",
    "long_title": "names an item whose title is longer than data.max_title_words. Raise it",
    "low_rating": "is unrated, or rated below data.min_rating. Lower it",
    "too_early": "is before data.since. Move it back",
    "too_late": "is after data.until. Move it on",
    "rare_user": "is by a user with fewer than data.min_user_events. Lower it, or data.min_item_events",
    "rare_item": "names an item with fewer than data.min_item_events. Lower it, or data.min_user_events",
}


@dataclass(frozen=True)
class Log:
    events: pl.DataFrame
    dropped: Counter[str] = field(default_factory=Counter)
    strict: bool = True  # refuse to become empty

    def without(self, reason: str, unwanted: pl.Expr | pl.Series, hint: str = "") -> Log:
        kept = self.events.filter(~unwanted)
        if kept.is_empty() and self.strict:
            earlier = ", ".join(f"{count:,} as {name}" for name, count in self.dropped.items())
            raise DataError(
                f"No event is left: each of the last {len(self.events):,} {_REMEDIES[reason]}.{hint}"
                + (f" Dropped before those: {earlier}." if earlier else "")
            )
        return Log(kept, self.dropped + Counter({reason: len(self.events) - len(kept)}), self.strict)


def filtered(source: Source, events: pl.DataFrame, items: pl.DataFrame, settings: DataSettings) -> Log:
    """Its events are (user, person, item, time), in the file's order. `item` is a place in `items`."""
    table = source.tables.get("events")
    numbers = [name for name in ("time", "rating") if table is not None and name in events.columns]
    log = Log(events.with_columns(pl.col(numbers).replace(_MISSING_NUMBERS, None)))
    for column in ("user", "item", "time"):
        log = log.without(f"no_{column}", pl.col(column).is_null())
    if table is not None:
        log = Log(
            log.events.with_columns(time=parse_times(table, log.events, settings.time_format)), log.dropped
        )
    log = _with_item_numbers(log, items)
    if settings.min_rating is not None:
        log = log.without("low_rating", (_ratings(table, log.events) < settings.min_rating).fill_null(True))
    person = pl.int_range(pl.len(), dtype=pl.UInt32).alias("person")
    numbered = log.events.select("user", person, "item", "time").with_columns(
        pl.col("person").min().over("user")
    )
    log = Log(numbered, log.dropped)

    first, last = (day_of(time) for time in numbered.select(a=pl.min("time"), b=pl.max("time")).row(0))
    span = f" The log runs from {first} to {last}."
    if (settings.since or settings.until) and days(last) * DAY < EARLIEST_CLOCK:
        raise DataError(f"data.since and data.until need dates or Unix times.{span} Check data.columns.time.")
    if settings.until is not None:
        log = log.without("too_late", pl.col("time") // DAY > days(settings.until), span)
    return _core(log, _widened(log, first, settings), settings, span)


def _widened(log: Log, first: date, settings: DataSettings) -> date | None:
    """The latest start, in steps back from `since`, that leaves `min_items`, or else all of the log."""
    if settings.since is None or settings.min_items is None:
        return settings.since
    starts = [settings.since]
    while starts[-1] > first:
        starts.append(starts[-1] - _WIDENING)

    def items_from(start: date) -> int:
        return _core(Log(log.events, strict=False), start, settings, "").events["item"].n_unique()

    return starts[bisect_left(starts, settings.min_items, hi=len(starts) - 1, key=items_from)]


def _core(log: Log, since: date | None, settings: DataSettings, span: str) -> Log:
    """The events from `since` on, less those of rare users and items, again and again until none is."""
    if since is not None:
        log = log.without("too_early", pl.col("time") // DAY < days(since), span)
    least = {
        "rare_user": ("person", settings.min_user_events),
        "rare_item": ("item", settings.min_item_events or 0),
    }
    before = None
    while before != len(log.events):
        before = len(log.events)
        for reason, (column, count) in least.items():
            if count > 1:
                log = log.without(reason, pl.len().over(column) < count)
    return log


def _with_item_numbers(log: Log, items: pl.DataFrame) -> Log:
    listed = items.with_row_index("number").filter(pl.col("fault").ne_missing("repeated"))
    joined = log.events.join(listed.select("item", "number", "fault"), "item", "left", maintain_order="left")
    unknown = joined.filter(pl.col("number").is_null())["item"]
    if len(unknown):
        _require_like_ids(
            unknown.unique(maintain_order=True), listed["item"].drop_nulls(), len(unknown) == len(joined)
        )
    log = Log(joined, log.dropped).without("unlisted_item", pl.col("number").is_null())
    for fault in ("no_title", "unclean_title", "long_title"):
        log = log.without(fault, pl.col("fault").eq_missing(fault))
    return Log(log.events.drop("item", "fault").rename({"number": "item"}), log.dropped)


def _require_like_ids(unknown: pl.Series, known: pl.Series, all_unknown: bool) -> None:
    """Dropping is for items that the table lacks, and not for ids that were respelt in one of the files."""
    if all_unknown:
        raise DataError(
            f"data.items: none of the log's items is in the item table. It has {unknown.head(3).to_list()}, "
            f"and the table {known.head(3).to_list()}. Use the same ids, or set data.columns.id."
        )
    bare = [ids.str.replace(r"^0*(\d+?)(\.0+)?$", "${1}") for ids in (unknown, known)]
    alike = bare[0].is_in(bare[1].implode())
    if alike.any():
        listed = known.filter(bare[1] == bare[0].filter(alike)[0])[0]
        raise DataError(
            f"data.items: the log has item {unknown.filter(alike)[0]!r}, and the item table only {listed!r}. "
            "Ids are text, and a spreadsheet may have changed them. Write them alike in both files."
        )


def _ratings(table: Table | None, events: pl.DataFrame) -> pl.Series:
    if table is None:
        raise DataError("data.min_rating: the demo data has no ratings. Leave it unset.")
    ratings = (
        events["rating"].str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).fill_nan(None)
    )
    table.require(
        events, ratings.is_not_null() | events["rating"].is_null(), "the rating {rating!r}. Write a number."
    )
    return ratings
