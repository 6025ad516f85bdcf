"""Rows that come ready split, in the format of D3, LatentR3 and VRec."""

import polars as pl

from vrec.data.formats import LIST_SEPARATOR
from vrec.data.tables import Table
from vrec.errors import DataError


def released_rows(table: Table, rows: pl.DataFrame, ids: pl.Series, history_length: int) -> pl.DataFrame:
    """(user, history, target, tied, ascending), with items by their place in `ids`."""
    table.require(rows, pl.col("target").is_not_null(), "no item_id. Fill it in or remove the row.")
    is_list = pl.col("history").str.contains(r"^(\[\s*[^\s,].*\]|[^\s,\[\]][^\[\]]*)$")
    table.require(rows, is_list, "the history {history!r}. Write a list of item ids, such as [12, 7].")
    rows = rows.with_columns(_listed("history").list.tail(history_length))
    used = pl.concat([rows["target"], rows["history"].explode()]).unique(maintain_order=True)
    unknown = used.filter(~used.is_in(ids.implode()))
    if len(unknown):
        raise DataError(
            f"data.items: {len(unknown)} items of {table.file} are not in the catalogue, such as "
            f"{unknown.head(3).to_list()}. Its ids look like {ids.head(3).to_list()}. "
            "List every item, under the same id."
        )
    known = pl.Enum(ids)
    times = (_listed("history_timestamp").list.last(), pl.col("timestamp"))
    last_time, time = (column.cast(pl.Float64, strict=False) for column in times)
    return rows.select(
        "user",
        pl.col("history").cast(pl.List(known)).to_physical().cast(pl.List(pl.Int32)),
        pl.col("target").cast(known).to_physical().cast(pl.Int32),
        tied=last_time == time,
        # Their ids are shuffled numbers. Ties follow the publisher's own, if any.
        ascending=pl.col("item_asin") > _listed("item_asins").list.last(),
    )


def _listed(column: str) -> pl.Expr:
    """A list as Python prints it, or a list column as its reader joined it."""
    text = pl.col(column)
    separator = pl.when(text.str.contains(r"^\[|,")).then(pl.lit(",")).otherwise(pl.lit(LIST_SEPARATOR))
    parts = text.str.strip_chars("[], ").str.split(separator)
    return parts.list.eval(pl.element().str.strip_chars(" '\""))
