"""What a dataset holds that decides the meaning of a score on it."""

from collections.abc import Mapping

import numpy as np
import polars as pl

_MARKUP = r"</?[A-Za-z][A-Za-z0-9]*(\s[^<>]*=|\s*/?>)|&(#\d+|[a-z]+);"


def audit_titles(items: pl.DataFrame) -> dict[str, float]:
    title = pl.col("title")
    counts = items.select(shared=title.is_duplicated(), markup=title.str.contains(_MARKUP), cut="cut").sum()
    return {f"titles/{name}": count for name, count in counts.row(0, named=True).items()}


def audit_targets(items: pl.DataFrame, splits: Mapping[str, pl.DataFrame]) -> dict[str, float]:
    """Counts of each split's targets. Those of ties are missing where the rows have no times."""
    trained = np.zeros(len(items), bool)
    for column in (splits["train"]["target"], splits["train"]["history"].explode()):
        trained[column.drop_nulls().to_numpy()] = True
    shared, places = items["title"].is_duplicated(), _places_in_id_order(items["item"])
    figures: dict[str, float] = {}
    for split, rows in splits.items():
        targets = rows["target"]
        counts = {
            "sharing_a_title": shared.gather(targets).sum(),
            "unseen_in_training": (~trained[targets.to_numpy()]).sum(),
            "in_their_history": rows.select(pl.col("history").list.contains(pl.col("target")).sum()).item(),
        }
        if rows["tied"].is_not_null().any():
            ascending = places.gather(targets) > places.gather(rows["history"].list.last())
            if "ascending" in rows.columns:
                ascending = rows["ascending"].fill_null(ascending)
            counts |= {"tied": rows["tied"].sum(), "tied_in_id_order": (rows["tied"] & ascending).sum()}
        figures |= {f"targets/{split}/{name}": int(count) for name, count in counts.items()}
    return figures


def _places_in_id_order(ids: pl.Series) -> pl.Series:
    numbers = ids.cast(pl.Float64, strict=False)
    return (ids if numbers.has_nulls() else numbers).rank("min")
