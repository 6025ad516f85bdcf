"""Settings that decide which rows a run sees."""

import codecs
import re
from datetime import date
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from vrec.settings import Settings

DEMO = "demo"
_CREDENTIALS = (
    r"(?i)://[^/?]*:[^/?]*@|^https?://[^/?]*@|[?&][^=&]*(auth|cred|key|pass|secret|sig|token)[^=&]*="
)
LOG_ONLY = (
    *("since", "until", "min_items", "min_rating", "min_user_events", "min_item_events"),
    *("max_title_words", "split"),
)
"""Rows that come ready split cannot be filtered or split again."""


class ColumnSettings(Settings):
    user: str | None = None
    """The log's column of users, if it has none of the usual names."""
    item: str | None = None
    """The log's column of items."""
    time: str | None = None
    """The log's column of times, or of any number that sorts the events."""
    rating: str | None = None
    """The log's column of ratings."""
    id: str | None = None
    """The item table's column of ids. Unset: the same as in the log, or one of the usual names."""
    title: str | None = None
    """The item table's column of titles."""
    category: str | None = None
    """The item table's column of categories."""


class DataSettings(Settings):
    path: str = Field(min_length=1)
    """A log, a folder or zip that holds a dataset, the URI of a log or zip, or `demo` for generated data."""
    items: str | None = Field(None, min_length=1)
    """The path or URI of a table of ids, titles and perhaps categories. Unset: found beside the log."""
    columns: ColumnSettings = ColumnSettings()
    encoding: str | None = None
    """Of those text files that are not UTF-8 and have no byte-order mark, such as `cp1252`."""
    time_format: str | None = Field(None, min_length=1)
    """How dates are written, such as `%d/%m/%Y %H:%M`. It is needed where day and month are ambiguous."""
    since: date | None = None
    """Drop events before this day, in UTC."""
    until: date | None = None
    """Drop events after this day."""
    min_items: int | None = Field(None, ge=1)
    """Move `since` back three months at a time until this many items have events, or the log begins."""
    min_rating: float | None = None
    """Drop events that are rated lower, or not at all."""
    min_user_events: int = Field(1, ge=1)
    """Drop users with fewer events. It alternates with `min_item_events` until both hold."""
    min_item_events: int | None = Field(None, ge=0)
    """Drop items with fewer events. Unset: 1 for Amazon's and Goodreads' files, and otherwise 0."""
    clean_titles: bool | None = None
    """Unescape HTML, trim quotes, and drop one-letter or scraped titles. Unset: for Amazon's files only."""
    max_title_words: int | None = Field(None, ge=1)
    """Drop items with longer titles."""
    max_title_characters: int = Field(1000, ge=1)
    """Cut longer titles. Items whose titles then match stay separate items."""
    split: Literal["time", "leave_one_out"] | None = None
    """All rows 8:1:1 by `time`, or each user's last two by `leave_one_out`. Unset: by time, if it can be."""
    history_length: int = Field(10, ge=1, le=1000)
    """The most items in a history."""
    max_train_rows: int | None = Field(None, ge=1)
    """Train on a seeded sample of this many rows."""
    max_eval_rows: int | None = Field(None, ge=1)
    """Validate, and test, on a seeded sample of this many rows."""
    sample_seed: int = Field(0, ge=0)
    """Seeds those samples. It is apart from `seed`, so that repeats see the same rows."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            codecs.decode(b"", name or "utf-8").strip("")
        except LookupError, TypeError:
            raise ValueError("it must name a text encoding, such as cp1252 or gbk") from None
        return name

    @model_validator(mode="after")
    def _a_window(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("since is after until. Swap them")
        if self.min_items and not self.since:
            raise ValueError("min_items moves since back, so set since too")
        return self

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        if any(is_uri(name) and re.search(_CREDENTIALS, name) for name in (self.path, self.items or "")):
            raise ValueError(
                "a URI holds a password, key or signature, and runs record their settings. Download the file "
                "and give its path, or put an object store's keys in the environment"
            )
        return self

    def absolute(self) -> Self:
        """The same files, named so that they are found from any working directory."""
        names = {"path": self.path, "items": self.items}
        return self.model_copy(
            update={
                key: str(Path(name).expanduser().resolve())
                for key, name in names.items()
                if name is not None and name != DEMO and not is_uri(name)
            }
        )


def is_uri(name: str) -> bool:
    return "://" in name
