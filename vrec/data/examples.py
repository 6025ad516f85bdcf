"""Turning events into rows of (history, target), and splitting and sampling those rows.

A row also says whether its target is `tied` in time with its history's last item.
"""

import numpy as np
import polars as pl
import pyarrow as pa

SPLITS = ("train", "valid", "test")


def windows(events: pl.DataFrame, history_length: int) -> pl.DataFrame:
    """One row for each event but a user's first, in time order. `later` counts that user's rows after it.

    As in LatentR3, equal times keep the order of `events` within a user, and of first events between users.
    """
    opening = pl.int_range(pl.len(), dtype=pl.UInt32)
    ordered = (
        events.with_columns(at=opening)
        .sort(pl.col("at").min().over("person"), "time", "at")
        .with_columns(at=opening, tied=pl.col("time") == pl.col("time").shift())
    )
    rows = (
        ordered.with_columns(
            earlier=pl.col("at") - pl.col("at").min().over("person"),
            later=pl.col("at").max().over("person") - pl.col("at"),
        )
        .filter(pl.col("earlier") > 0)
        .sort("time", "at")
    )
    lengths = np.minimum(rows["earlier"].to_numpy(), history_length).astype(np.int64)
    offsets = np.r_[0, lengths.cumsum()]
    places = np.repeat(rows["at"].to_numpy() - offsets[1:], lengths)
    places += np.arange(len(places))
    histories = pa.LargeListArray.from_arrays(offsets, ordered["item"].cast(pl.Int32).to_numpy()[places])
    return rows.select(
        "user",
        history=pl.Series(histories),
        target=pl.col("item").cast(pl.Int32),
        tied="tied",
        later="later",
        earlier="earlier",
    )


def split_by_time(rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """The paper's global split: the first 80% of `rows` train, the next 10% validate, the rest test."""
    first_cut, second_cut = len(rows) * 8 // 10, len(rows) * 9 // 10
    return dict(zip(SPLITS, (rows[:first_cut], rows[first_cut:second_cut], rows[second_cut:]), strict=True))


def leave_one_out(rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Each user's last row tests, and the one before it validates. A user's only row trains."""
    valid, test = pl.col("later") == 1, (pl.col("later") == 0) & (pl.col("earlier") > 1)
    return dict(zip(SPLITS, map(rows.filter, (~valid & ~test, valid, test)), strict=True))


def sample(rows: pl.DataFrame, limit: int | None, seed: int) -> pl.DataFrame:
    """At most `limit` of `rows`, in their order. A larger sample contains every smaller one."""
    return (
        rows if limit is None else rows[np.sort(np.random.default_rng(seed).permutation(len(rows))[:limit])]
    )
