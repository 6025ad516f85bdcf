"""From parsed files to a dataset: the catalogue, each split's rows with items given by number, an audit."""

from dataclasses import dataclass

import polars as pl

from vrec.data.audit import audit_targets, audit_titles
from vrec.data.events import filtered
from vrec.data.examples import SPLITS, leave_one_out, sample, split_by_time, windows
from vrec.data.items import judged_items
from vrec.data.released import released_rows
from vrec.data.settings import DataSettings
from vrec.data.sources import Parts, Source
from vrec.data.times import day_of
from vrec.errors import DataError

type Splits = dict[str, pl.DataFrame]
_SOUND = pl.col("fault").is_null()


@dataclass(frozen=True)
class Dataset:
    items: pl.DataFrame  # item, title, category
    splits: Splits  # user (null if unknown), history, target, tied (null if unknown)
    audit: dict[str, float]

    def require_rows(self, *splits: str) -> None:
        """Refuse the dataset if all of these splits are empty."""
        if not any(len(self.splits[split]) for split in splits):
            dropped = "".join(
                f" {count:,} were dropped as {name.rpartition('/')[2]}."
                for name, count in self.audit.items()
                if name.startswith("events/dropped/")
            )
            raise DataError(
                f"data.path: {self.audit['events/kept']:,} events leave the {splits[0]} split without rows. "
                f"A row needs two events of one user; provide more interactions, or filter fewer.{dropped}"
            )


def assemble(source: Source, parts: Parts, settings: DataSettings) -> Dataset:
    """The audit covers all rows; only then are the samples drawn that `settings` ask for."""
    listed = judged_items(source, parts["items"], settings)
    if source.is_split:
        ids, audit = listed.filter(_SOUND)["item"], dict[str, float]()
        splits = {
            split: released_rows(source.tables[split], parts[split], ids, settings.history_length)
            for split in SPLITS
        }
    else:
        listed, splits, audit = _from_log(source, parts["events"], listed, settings)
    items = listed.filter(_SOUND)
    audit |= {"item_table/read": len(listed)}
    audit |= {
        f"item_table/dropped/{k}": n
        for k, n in listed["fault"].drop_nulls().value_counts().sort("fault").rows()
    }
    audit |= {
        "items": len(items),
        "distinct_titles": items["title"].n_unique(),
        "categories": items["category"].n_unique() if items["category"].count() else 0,
    }
    audit |= audit_titles(items) | audit_targets(items, splits)
    for split, rows in splits.items():
        limit = settings.max_train_rows if split == "train" else settings.max_eval_rows
        splits[split] = sample(rows.select("user", "history", "target", "tied"), limit, settings.sample_seed)
        audit |= {f"rows/{split}": len(splits[split]), f"rows_available/{split}": len(rows)}
    dataset = Dataset(items.select("item", "title", "category"), splits, audit)
    dataset.require_rows(*SPLITS)
    return dataset


def check_first_items(source: Source, settings: DataSettings) -> None:
    """Before a long log is parsed."""
    if source.tables:
        judged_items(source, source.tables["items"].sample(), settings)


def _from_log(
    source: Source, read: pl.DataFrame, listed: pl.DataFrame, settings: DataSettings
) -> tuple[pl.DataFrame, Splits, dict[str, float]]:
    log = filtered(source, read, listed, settings)
    least = settings.min_item_events
    if source.publisher if least is None else least:
        unused = ~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(log.events["item"].unique().implode())
        listed = listed.with_columns(
            pl.col("fault").fill_null(pl.when(unused).then(pl.lit("too_few_events")))
        )
    numbers = listed["fault"].is_null().cum_sum().cast(pl.Int32) - 1
    events = log.events.with_columns(item=numbers.gather(log.events["item"]))
    rows = windows(events, settings.history_length)
    if not source.has_clock:
        rows = rows.with_columns(tied=pl.lit(None, pl.Boolean))
    by_time = settings.split == "time" or (settings.split is None and source.has_clock)
    splits = split_by_time(rows) if by_time else leave_one_out(rows)
    audit: dict[str, float] = {
        "events/read": len(read),
        "events/kept": len(events),
        "users": len(events) - len(rows),
    }
    audit |= {f"events/dropped/{reason}": count for reason, count in log.dropped.items()}
    audit["events/repeated"] = len(events) - events.select("person", "item", "time").n_unique()
    if settings.since is not None:
        audit["events/first_day"] = int(f"{day_of(events.select(pl.min('time')).item()):%Y%m%d}")
    return listed, splits, audit
