"""A split's rankings as a table of the user's own ids."""

import polars as pl

from vrec.evaluation.metrics import MISS
from vrec.tensors import PAD, Tensors


def predictions_table(items: pl.DataFrame, rows: pl.DataFrame, results: Tensors) -> pl.DataFrame:
    """One line per row, in the split's order. A rank is null where the target was not in the list."""
    as_id = pl.element().replace_strict(range(len(items)), items["item"], return_dtype=pl.String)
    ranked = pl.DataFrame({name: results[name].numpy() for name in ("items", "scores", "rank", "title_rank")})
    found = pl.col("items").arr.to_list().list.filter(pl.element() != PAD)
    return rows.hstack(ranked).select(
        "user",
        pl.col("history").list.eval(as_id),
        target=items["item"].gather(rows["target"]),
        tied="tied",
        items=found.list.eval(as_id),
        scores=pl.col("scores").arr.to_list().list.head(found.list.len()),
        rank=pl.col("rank").replace(MISS, None),
        title_rank=pl.col("title_rank").replace(MISS, None),
    )
