"""Times as people write them, as nanoseconds since 1970."""

import re
import warnings
from datetime import UTC, date, datetime, timedelta

import polars as pl
from dateutil import parser

from vrec.data.tables import Table

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LAST_SECOND = 9 * 10**9  # the year 2255, about where nanoseconds leave 64 bits
DAY = 86_400 * 10**9
EARLIEST_CLOCK = 10**17  # in 1973
_UNITS = (1, 10**3, 10**6, 10**9)  # in a second
_ISO = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?$"
_COMPACT_DAY = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_KNOWN_FORMATS = {
    r"^\w{3} \w{3} \d\d \d\d:\d\d:\d\d [+-]\d{4} \d{4}$": "%a %b %d %H:%M:%S %z %Y",  # Goodreads
    _COMPACT_DAY + "$": "%Y%m%d",
    _COMPACT_DAY + r"[0-2]\d[0-5]\d$": "%Y%m%d%H%M",
    _COMPACT_DAY + r"[0-2]\d([0-5]\d){2}$": "%Y%m%d%H%M%S",
}
_DAY_AND_MONTH = r"(?:^|[^\d:./-])(\d\d?)[./ -]+(\d\d?)[./ ,-]+\d"
_YEAR_MAY_LEAD = r"(^|\s)\d\d[/-]\d\d[/-]\d\d(\D|$)"
_TIME = pl.col("time")


def parse_times(table: Table, events: pl.DataFrame, time_format: str | None) -> pl.Series:
    """The `time` of `events`, none of them null. The whole column decides how it is read."""
    texts = events["time"]
    fitting = (
        known
        for pattern, known in _KNOWN_FORMATS.items()
        if re.match(pattern, texts[0]) and texts.str.contains(pattern).all()
    )
    time_format = time_format or next(fitting, None)
    if time_format is not None:
        return _formatted(table, events, time_format)
    billionths = events["time"].cast(pl.Decimal(38, 9), strict=False).to_physical()
    if billionths.is_null().all():
        return _dates(table, events)
    table.require(
        events, billionths.is_not_null(), "the time {time!r}, where others are numbers. Write them all alike."
    )
    table.require(
        events,
        ~_TIME.str.contains(r"^\d(\.\d{1,5})?E\+\d+$"),
        "the time {time!r}, which a spreadsheet has rounded. Save the column with all of its digits.",
    )
    return _numbers(table, events, billionths)


def days(day: date) -> int:
    """Since 1970."""
    return (day - _EPOCH.date()).days


def day_of(time: int) -> date:
    return (_EPOCH + timedelta(microseconds=time // 1000)).date()


def _numbers(table: Table, events: pl.DataFrame, billionths: pl.Series) -> pl.Series:
    """Their size tells seconds from milliseconds and finer units. A log may mix them, if each is recent."""
    size = billionths.abs() // 10**9
    table.require(events, size < _LAST_SECOND * _UNITS[-1], "the time {time!r}, which is too large.")
    units = pl.select(
        pl.coalesce(pl.when(size < _LAST_SECOND * unit).then(unit) for unit in _UNITS)
    ).to_series()
    seconds = size // units
    recent = seconds >= EARLIEST_CLOCK // 10**9
    if table.heading("time") == "order" or recent.sum() < 0.99 * len(recent):  # a counter, and no clock
        return (billionths // units.max()).cast(pl.Int64)
    table.require(
        events, recent | (units == 1), "the time {time!r}, whose unit is unlike the others'. Mend it."
    )
    return (billionths // units).cast(pl.Int64)


def _formatted(table: Table, events: pl.DataFrame, time_format: str) -> pl.Series:
    try:
        times = events["time"].str.to_datetime(
            time_format.replace(".%f", "%.f"), time_unit="us", strict=False
        )
    except pl.exceptions.PolarsError as error:
        raise table.file.error(f"cannot be read with data.time_format={time_format!r}: {error}") from None
    micros = times.to_physical()
    table.require(
        events, micros.abs() < _LAST_SECOND * 10**6, "the time {time!r}, which does not fit data.time_format."
    )
    return micros * 1000


def _dates(table: Table, events: pl.DataFrame) -> pl.Series:
    texts = events["time"].unique()
    iso, day_first = texts.str.contains(_ISO), _is_day_first(table, events)
    with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
        values = [_date(text, plain, day_first) for text, plain in zip(texts, iso, strict=True)]
    times = events["time"].replace_strict(texts, pl.Series(values, dtype=pl.Int64))
    table.require(
        events,
        times.is_not_null(),
        "the time {time!r}. Write a number or a whole date, or set data.time_format or data.columns.time.",
    )
    return times


def _date(text: str, iso: bool, day_first: bool) -> int | None:
    try:
        if iso:
            moment = datetime.fromisoformat(text)
        else:  # where the year leads, the month follows it; a missing year falls out of range
            unsigned = re.sub(r"(GMT|UTC)(?=[+-])", "", text)  # dateutil would read GMT+1 as an hour behind
            moment = parser.parse(
                unsigned, default=datetime.min, dayfirst=day_first and not text[:4].isdigit()
            )
        elapsed = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    except ValueError, OverflowError, parser.UnknownTimezoneWarning:
        return None
    return (
        elapsed // timedelta(microseconds=1) * 1000 if abs(elapsed.total_seconds()) < _LAST_SECOND else None
    )


def _is_day_first(table: Table, events: pl.DataFrame) -> bool:
    first, second = (events["time"].str.extract(_DAY_AND_MONTH, group).cast(pl.Int8) for group in (1, 2))
    day_first, month_first = (first > 12).any(), (second > 12).any()
    if day_first == month_first:
        table.require(
            events,
            (second <= 12).fill_null(True) if day_first else first.eq_missing(second),
            "the date {time!r}, and the order of day and month is ambiguous. Set data.time_format, such as "
            "%d/%m/%Y or %m/%d/%Y.",
        )
    if day_first:
        table.require(
            events,
            ~_TIME.str.contains(_YEAR_MAY_LEAD),
            "the date {time!r}, which may open with its day or its year. Set data.time_format.",
        )
    return day_first
