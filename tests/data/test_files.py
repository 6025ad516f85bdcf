"""Files as people save them give the dataset of a clean one, or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
from compression import zstd
from datetime import UTC, datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.files import CATALOGUE, EVENTS, ITEMS, LOG, contents, load, table
from vrec.errors import DataError

WINDOW = {"since": "2024-03-06", "until": "2024-03-24"}  # so that a time's unit and day matter


def parquet(**changes):
    frame = pl.DataFrame(EVENTS, schema=["user", "item", "time"], orient="row").with_columns(**changes)
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def with_times(write):
    return table("user,item,time", [(u, i, write(datetime.fromtimestamp(t, UTC))) for u, i, t in EVENTS])


LOGS = {
    "bom and crlf": "\ufeff" + LOG.replace("\n", "\r\n"),
    "mixed line ends": LOG.replace("\nu1", "\r\nu1").replace("\nu0,x", "\ru0,x"),
    "utf-16": LOG.replace(",", "\t").encode("utf-16"),
    "semicolons": LOG.replace(",", ";"),
    "tabs": LOG.replace(",", "\t"),
    "spaces": LOG.replace(",", " , "),
    "header spelling": LOG.replace("user,item,time", "User ID, itemId ,TIMESTAMP"),
    "blank lines": "\n" + LOG.replace("\nu1", "\n\n  \nu1") + "\n,,\n",
    "title lines": "Export, of 2024\n\n" + LOG,
    "padded title": "sep=,\nOur shop,,\n" + LOG,
    "trailing commas": LOG.replace("\n", ",\n"),
    "joined files": LOG.replace("\nu1,x", "\nuser,item,time\nu1,x"),
    "json lines": "\n".join(json.dumps({"time": t, "user": u, "item": i}) for u, i, t in EVENTS),
    "parquet": parquet(),
    "parquet of floats": parquet(time=pl.col("time").cast(pl.Float64)),
    "parquet of datetimes": parquet(time=pl.from_epoch("time").dt.replace_time_zone("UTC")),
    "milliseconds": with_times(lambda t: int(t.timestamp()) * 1000),
    "nanoseconds": with_times(lambda t: int(t.timestamp()) * 10**9),
    "mixed units": with_times(lambda t: int(t.timestamp()) * 1000 ** (t.day % 2)),
    "fractions": with_times(lambda t: t.timestamp() + 0.5),
    "iso dates": with_times(datetime.date),
    "iso zones": with_times(lambda t: t.astimezone(timezone(timedelta(hours=13 * (t.day % 2)))).isoformat()),
    "day first": with_times(lambda t: f"{t:%d.%m.%Y %H:%M}"),
    "month first": with_times(lambda t: f"{t.month}/{t.day}/{t:%y %I:%M %p}"),
    "year first": with_times(lambda t: f"{t:%Y/%m/%d}"),
    "weekday first": with_times(lambda t: f"{t:%a %d/%m/%Y}"),
    "compact": with_times(lambda t: f"{t:%Y%m%d}"),
    "compact with hours": with_times(lambda t: f"{t:%Y%m%d%H%M%S}"),
    "javascript": with_times(lambda t: f"{t + timedelta(hours=13):%a %b %d %Y %H:%M:%S} GMT+1300"),
    "an order number": table("Order #,Customer,SKU,Date", [(n, *event) for n, event in enumerate(EVENTS)]),
    "month names": with_times(lambda t: f"{t:%d %b %Y}"),
}


@pytest.mark.parametrize("variant", LOGS)
def test_a_log_as_people_save_it(tmp_path, variant):
    clean, found = load(tmp_path, **WINDOW), load(tmp_path, LOGS[variant], **WINDOW)
    assert contents(found) == contents(clean)
    assert found.audit == clean.audit
    assert clean.audit["events/kept"] == 19


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_compression_changes_nothing_and_a_cut_or_misnamed_archive_is_refused(tmp_path, suffix, module):
    packed, name = module.compress(LOG.encode()), f"events [1].csv.{suffix}"
    assert contents(load(tmp_path, packed, name=name)) == contents(load(tmp_path))
    for spoilt in (packed[:-9], LOG.encode()):
        with pytest.raises(DataError, match="Check that it is whole"):
            load(tmp_path, spoilt, name=name)


TITLES = st.lists(
    st.sampled_from(
        ['"', "'", ",", ";", "\t", "|", "\n", " ", "NA", "null", "#", "é", "青", "🎵", "</s>", "=1"]
    ),
    min_size=1,
    max_size=6,
).map(lambda parts: "".join(parts).strip() or "None")


@given(st.lists(TITLES, min_size=3, max_size=3), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_titles_stay_titles(tmp_path_factory, titles, delimiter, quoting):
    rows = [(id, title) for (id, *_), title in zip(ITEMS, titles, strict=True)]
    items = table("item,title", rows, delimiter=delimiter, quoting=quoting).replace("\n", "\r\n")
    assert load(tmp_path_factory.mktemp("shop"), items=items).items.select("item", "title").rows() == rows


def test_a_tab_separated_file_may_quote_nothing(tmp_path):
    filler = "".join(f"item-{n}\t{'a' * 500}\n" for n in range(3000))
    items = "item\ttitle\n" + filler + '007\t"Weird Al" Yankovic\n7\t12" single\nx\t"Unclosed\n'
    titles = load(tmp_path, items=items).items["title"][-3:].to_list()
    assert titles == ['"Weird Al" Yankovic', '12" single', '"Unclosed']


def test_titles_that_are_equal_once_cut_stay_separate_items(tmp_path):
    dataset = load(
        tmp_path, items="item,title\n007,Blue Train\n7,Blue Moon\nx,Blue\n", max_title_characters=5
    )
    assert dataset.items["title"].to_list() == ["Blue"] * 3
    assert (dataset.audit["titles/cut"], dataset.audit["titles/shared"]) == (2, 3)


@pytest.mark.parametrize("block_bytes", [1, 150, 700])
@pytest.mark.parametrize("variant", ["blank lines", "json lines", "parquet", "day first"])
def test_the_size_of_a_block_changes_nothing(tmp_path, variant, block_bytes):
    assert contents(load(tmp_path, LOGS[variant], block_bytes=block_bytes)) == contents(load(tmp_path))


AMBIGUOUS = with_times(lambda t: f"{1 + t.day % 12:02}/{1 + t.day // 12:02}/2024")


def test_settings_settle_what_a_file_leaves_open(tmp_path):
    assert load(tmp_path, AMBIGUOUS, time_format="%d/%m/%Y", since="2024-02-01").audit["events/kept"] == 14
    latin = CATALOGUE.replace("🎵", "é").encode("cp1252")
    assert load(tmp_path, items=latin, encoding="cp1252").items["title"][2].endswith("é")
    assert load(tmp_path, items=CATALOGUE.replace(" ", "\xa0")).items.rows() == ITEMS
    assert load(tmp_path, encoding="cp1252").items.rows() == ITEMS
    columns = {
        "user": "who",
        "item": "what",
        "time": "when",
        "id": "key",
        "title": "label",
        "category": "kind",
    }
    renamed = table("Who,what,when", EVENTS), table("key,label,kind", ITEMS)
    assert contents(load(tmp_path, *renamed, columns=columns)) == contents(load(tmp_path))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"events": LOG.replace("user,", "who,")}, r"no user column.*data\.columns\.user.*Found: 'who"),
        ({"events": LOG.replace(",time", ",time,Time")}, "two columns named"),
        ({"events": LOG + "\nu1,7,soon\n"}, "line 25, has the time 'soon'"),
        ({"events": LOG + "u1,7,1.71137E+12\n"}, "a spreadsheet has rounded"),
        ({"events": AMBIGUOUS}, r"day and month is ambiguous\. Set data\.time_format"),
        ({"events": with_times(lambda t: f"{t:%y-%m-%d}")}, "its day or its year"),
        ({"events": LOG + LOG * 5 + "u1,7,17113680000\n"}, "whose unit is unlike"),
        ({"events": with_times(lambda t: t.day), "until": "2024-01-01"}, "need dates or Unix times"),
        ({"items": CATALOGUE + "8,Hello\nworld,film\n"}, "line 7, .* a line break"),
        ({"events": with_times(lambda t: f"{t:%H:%M}")}, "a whole date"),
        ({"events": LOG + "u1,07,5\n"}, "the log has item '07', and the item table only '007'"),
        ({"events": table("user,item,time", [("u", "a", 1)])}, r"none of the log's items.*\['a'\]"),
        ({"events": "user,item,time\nu,7,1\n"}, "without rows"),
        ({"events": "user,item,time\n"}, "has no rows"),
        ({"events": ""}, r"data\.path: .* is empty"),
        ({"events": '{"user": 1, "item": 7, "time": 1}\n{"user": \n'}, "line 2, is not one JSON object"),
        ({"events": "{'user': __import__('os').getpid()}\n"}, "line 1, is not one JSON object"),
        ({"events": parquet()[:-20]}, "not a whole Parquet file"),
        ({"events": b"PK\x03\x04 a workbook"}, "Save the table as CSV"),
        ({"events": LOG + "u" * 16_000_001}, "line 24, is over 16,000,000 characters"),
        ({"items": CATALOGUE + "8," + "a" * 100_001}, "title of over 100,000 characters for item '8'"),
        ({"items": CATALOGUE + "7,Other,film\n"}, "line 6, has a second, different item '7'"),
        ({"items": CATALOGUE + "8,Hello, world,film\n"}, "line 6, has 4 values"),
        ({"items": CATALOGUE + '8,"Open,film\n9,Lost,film\n'}, "line 6, has a stray quote"),
        ({"items": CATALOGUE.replace("🎵", "é").encode("latin-1")}, r"not UTF-8.*data\.encoding"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_names_the_cause(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        load(tmp_path, **files)
