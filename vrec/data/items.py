"""From an item table to the items that may enter the catalogue."""

import html

import polars as pl

from vrec.data.formats import LIST_SEPARATOR
from vrec.data.settings import DataSettings
from vrec.data.sources import Source
from vrec.data.tables import Table

MAX_TITLE_CHARACTERS = 100_000
_TITLE = pl.col("title")


def judged_items(source: Source, listed: pl.DataFrame, settings: DataSettings) -> pl.DataFrame:
    """Each line's item, title and category, whether the title was `cut`, and its `fault`, if it has one."""
    table = source.tables.get("items")
    cleans = source.publisher == "amazon" if settings.clean_titles is None else settings.clean_titles
    items = listed.with_columns(_TITLE.str.replace_all("\N{NO-BREAK SPACE}", " "), category=_coarsest(source))
    if cleans:
        items = items.with_columns(
            _unescaped(items["title"]).str.strip_chars().str.strip_chars('" ').replace("", None)
        )
    words = _TITLE.str.count_matches(" ", literal=True) + 1
    # As LatentR3 does: where scraping failed, Amazon's metadata holds a piece of the page.
    scraped = _TITLE.str.contains("<span id", literal=True) | (_TITLE.str.len_chars() > MAX_TITLE_CHARACTERS)
    faults = {
        "no_id": pl.col("item").is_null(),
        "no_title": _TITLE.is_null(),
        "unclean_title": pl.lit(cleans) & (scraped | (_TITLE.str.len_chars() < 2)),
        "long_title": words > settings.max_title_words if settings.max_title_words else pl.lit(False),
    }
    items = items.with_columns(
        fault=pl.coalesce(pl.when(rule).then(pl.lit(name)) for name, rule in faults.items())
    )
    if table is not None:
        _require_sound(table, items, source)
    # Of an item's lines the first sound one counts or, if none is, the first.
    items = items.with_columns(turn=pl.int_range(pl.len()) + len(items) * pl.col("fault").is_not_null())
    repeated = (pl.col("turn") > pl.col("turn").min().over("item")) & pl.col("item").is_not_null()
    return items.select(
        "item",
        _TITLE.str.head(settings.max_title_characters).str.strip_chars(),
        "category",
        cut=_TITLE.str.len_chars() > settings.max_title_characters,
        fault=pl.when(repeated).then(pl.lit("repeated")).otherwise("fault"),
    )


def _require_sound(table: Table, items: pl.DataFrame, source: Source) -> None:
    sound = items.filter(pl.col("fault").is_null())
    table.require(
        sound,
        _TITLE.str.len_chars() <= MAX_TITLE_CHARACTERS,
        f"a title of over {MAX_TITLE_CHARACTERS:,} characters for item {{item!r}}. Shorten it.",
    )
    if source.publisher is None:
        table.require(
            sound.unique(["item", "title"], keep="first", maintain_order=True),
            pl.col("item").is_first_distinct(),
            "a second, different item {item!r}. Keep one.",
        )
    if source.is_split:
        table.require(
            items, pl.col("fault").is_null(), "no usable id or title for item {item!r}. Fill it in."
        )


def _coarsest(source: Source) -> pl.Expr:
    """The first of a list of genres, or of a path of categories. Amazon's paths open with the department."""
    heading = source.tables["items"].heading("category") if source.tables else None
    separator = " " if heading and heading.endswith(":token_seq") else LIST_SEPARATOR
    levels = pl.col("category").str.split(separator)
    if source.publisher == "amazon":
        return levels.list.head(2).list.last().str.replace_all("&amp;", "&", literal=True)
    return levels.list.first().str.strip_chars()


def _unescaped(titles: pl.Series) -> pl.Series:
    escaped = titles.filter(titles.str.contains("&", literal=True)).unique()
    return titles.replace(escaped, pl.Series(map(html.unescape, escaped), dtype=pl.String))
