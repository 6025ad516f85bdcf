"""A prepared dataset's tables as a catalogue and as tensors."""

import numpy as np
import polars as pl
import torch

from vrec.data.catalogue import Catalogue
from vrec.tensors import PAD, Tensors


def as_catalogue(items: pl.DataFrame) -> Catalogue:
    return Catalogue(*(items[column].to_list() for column in ("item", "title", "category")))


def as_tensors(rows: pl.DataFrame) -> Tensors:
    """`history` [rows, longest] with PAD on the left, `target`, a number for each `user`, and `tied`.

    That is 1 if the target has the time of the history's last item, 0 if it is later, and PAD if unknown.
    """
    lengths = rows["history"].list.len().to_numpy()
    history = np.full((len(rows), lengths.max()), PAD)
    history[np.arange(history.shape[1], 0, -1) <= lengths[:, None]] = rows["history"].explode().to_numpy()
    columns = {
        "history": history,
        "target": rows["target"].cast(pl.Int64).to_numpy(),
        "user": user_numbers(rows),
        "tied": rows["tied"].cast(pl.Int8).fill_null(PAD).to_numpy(),
    }
    return {name: torch.tensor(column) for name, column in columns.items()}


def user_numbers(rows: pl.DataFrame) -> np.ndarray:
    """A row without a user counts as a user of its own."""
    own_number = pl.int_range(len(rows)) + len(rows) + 1
    return (
        rows.select(pl.col("user").rank("dense").cast(pl.Int64).fill_null(own_number)).to_series().to_numpy()
    )
