"""The same small shop, as each publisher would ship it."""

import gzip
import json
import zipfile
from datetime import datetime, timedelta, timezone

import pytest

from tests.data.files import DAY, read, table, write
from vrec.data.dataset import as_tensors
from vrec.errors import DataError, SettingError

ITEMS = [("1", "Amélie & Co", "Comedy"), ("2", "Heat: Part 2", "Action"), ("3", "Up", "Comedy")]
EVENTS = [(str(10 + n % 2), "123"[n % 3], 1 + n % 5, 1_500_000_000 + n * DAY) for n in range(30)]
PACIFIC = timezone(timedelta(hours=-8))


def lines(records, spell=json.dumps):
    return gzip.compress("".join(f"{spell(record)}\n" for record in records).encode())


def joined(rows, delimiter):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


REVIEWS = [{"overall": float(r), "reviewerID": u, "asin": i, "unixReviewTime": t} for u, i, r, t in EVENTS]
ESCAPED = [(i, title.replace("&", "&amp;"), ["Films", genre, "Other"]) for i, title, genre in ITEMS]
UNUSED = [("4", "Never chosen", ["Films"]), ("1", "Listed again", [])]
GENRES = [(i, title, f"{genre}|Drama") for i, title, genre in ITEMS]
PUBLISHED = {
    "amazon 2014": {
        "reviews_Films_5.json.gz": lines(REVIEWS),
        "meta_Films.json.gz": lines(
            [{"asin": "0"}, *({"asin": i, "title": t, "categories": [c, ["x"]]} for i, t, c in ESCAPED)], repr
        ),
    },
    "amazon 2018": {
        "Films_5.json.gz": lines(REVIEWS),
        "meta_Films.json.gz": lines({"category": c, "title": t, "asin": i} for i, t, c in ESCAPED + UNUSED),
    },
    "amazon 2023": {
        "Films.jsonl.gz": lines(
            {"rating": r, "title": "Good", "asin": "9", "parent_asin": i, "user_id": u, "timestamp": t * 1000}
            for u, i, r, t in EVENTS
        ),
        "meta_Films.jsonl.gz": lines({"title": t, "categories": c, "parent_asin": i} for i, t, c in ESCAPED),
    },
    "goodreads": {
        "goodreads_interactions_poetry.json.gz": lines(
            {"user_id": u, "book_id": i, "is_read": True, "rating": r}
            | {"date_added": f"{datetime.fromtimestamp(t, PACIFIC):%a %b %d %H:%M:%S %z %Y}"}
            for u, i, r, t in EVENTS
        ),
        "goodreads_books_poetry.json.gz": lines(
            {"asin": "", "book_id": i, "title": t, "popular_shelves": [{"count": "2", "name": "to-read"}]}
            for i, t, _ in ITEMS + UNUSED
        ),
    },
    "microlens": {
        "MicroLens-50k_pairs.csv": table("user,item,timestamp", [(u, i, t * 1000) for u, i, _, t in EVENTS]),
        "MicroLens-50k_titles.csv": table("item,title", [item[:2] for item in ITEMS]),
    },
    "movielens": {
        "ratings.csv": table("userId,movieId,rating,timestamp", EVENTS),
        "movies.csv": table("movieId,title,genres", GENRES),
        "tags.csv": "userId,movieId,tag,timestamp\n",
    },
    "movielens 1m": {
        "ratings.dat": joined(EVENTS, "::"),
        "movies.dat": joined(GENRES, "::").encode("latin-1"),
        "users.dat": "10::F\n",
    },
    "movielens 100k": {
        "u.data": joined(EVENTS, "\t"),
        "u.item": joined([(i, t, "01-Jan-1995", "", 0) for i, t, _ in ITEMS], "|").encode("latin-1"),
    },
    "recbole": {
        "shop.inter": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + joined(EVENTS, "\t"),
        "shop.item": "item_id:token\tmovie_title:token_seq\tclass:token_seq\n"
        + joined(GENRES, "\t").replace("|", " "),
    },
}


@pytest.mark.parametrize("publisher", PUBLISHED)
def test_a_publishers_files_give_the_same_dataset_as_a_plain_log(tmp_path, publisher):
    files, settings = PUBLISHED[publisher], {"since": "2017-07-16"}
    settings |= {} if publisher == "microlens" else {"min_rating": 2}
    plain = {
        "log.csv": table("user,item,rating,time", EVENTS),
        "items.csv": table("item,title,category", ITEMS),
    }
    write(tmp_path / "plain", plain)
    write(tmp_path / "shop", files)
    with zipfile.ZipFile(tmp_path / "shop.zip", "w") as archive:
        for name in files:
            archive.write(tmp_path / "shop" / name, f"shop/{name}")
    expected = read(tmp_path / "plain", **settings)
    columns = 2 if publisher in ("goodreads", "microlens", "movielens 100k") else 3
    for path in ("shop", "shop.zip", f"shop/{next(iter(files))}"):
        found = read(tmp_path / path, **settings)
        assert [row[:columns] for row in found.items.rows()] == [item[:columns] for item in ITEMS]
        assert all(found.splits[split].equals(rows) for split, rows in expected.splits.items())


def test_amazons_titles_are_cleaned_as_latentr3_does(tmp_path):
    titles = [" &quot;Heat&quot; ", '<span id="x">Page</span>', "X", "", "one two three four", "<b>Bold</b>"]
    reviews = [{"reviewerID": "u", "asin": str(n % 7), "unixReviewTime": n} for n in range(70)]
    metadata = [{"asin": str(n), "title": title} for n, title in enumerate(titles)]
    write(tmp_path, {"A_5.json.gz": lines(reviews), "meta_A.json.gz": lines(metadata)})
    dataset = read(tmp_path, max_title_words=3)
    assert dataset.items["title"].to_list() == ["Heat", "<b>Bold</b>"]
    dropped = {name.rpartition("/")[2]: n for name, n in dataset.audit.items() if "events/dropped" in name}
    assert dropped == {"unlisted_item": 10, "no_title": 10, "unclean_title": 20, "long_title": 10}
    assert dataset.audit["titles/markup"] == 1


def test_sequences_without_times_leave_one_out(tmp_path):
    write(
        tmp_path, {"M_pairs.tsv": "1\t3 1 2 3\n2\t2 1\n", "M_titles.csv": table("item,title,category", ITEMS)}
    )
    assert {name: rows.rows() for name, rows in read(tmp_path).splits.items()} == {
        "train": [("1", [2], 0, None), ("2", [1], 0, None)],
        "valid": [("1", [2, 0], 1, None)],
        "test": [("1", [2, 0, 1], 2, None)],
    }
    with pytest.raises(SettingError, match="only orders each user's items"):
        read(tmp_path, split="time")


def test_an_id_in_a_printed_list_may_hold_the_separator_of_list_columns(tmp_path):
    rows = "history_item_id,item_id\n\"['a|b', 'c']\",c\n['a|b'],c\n"
    files = {f"{split}/a.csv": rows for split in ("train", "valid", "test")}
    write(tmp_path, files | {"info/a.txt": "First\ta|b\nSecond\tc\n"})
    assert read(tmp_path).splits["train"]["history"].to_list() == [[0, 1], [0]]


def test_a_split_folder_gives_its_rows_and_its_own_catalogue(tmp_path):
    header = "user_id,item_asins,item_asin,history_item_id,item_id,history_timestamp,timestamp"
    files = {
        "train/a.csv": 'history_item_id,item_id\n"[0, 1, 2]",1\n[2],0\n',
        "valid/a.csv": "user_id,history_item_id,item_id\nann,\"['1', '0']\",2\n",
        "test/a.csv": table(
            header, [("bob", ["B"], "C", [1], 0, [5], 5), ("eve", ["B"], "A", [1], 2, [4], 5)]
        ),
        "info/a.txt": 'The "First"\t0\nTab\tinside\t1\nThird\t2\n',
    }
    write(tmp_path, files)
    dataset = read(tmp_path, history_length=2)
    assert dataset.items["title"].to_list() == ['The "First"', "Tab\tinside", "Third"]
    assert {name: rows.rows() for name, rows in dataset.splits.items()} == {
        "train": [(None, [1, 2], 1, None), (None, [2], 0, None)],
        "valid": [("ann", [1, 0], 2, None)],
        "test": [("bob", [1], 0, True), ("eve", [1], 2, False)],
    }
    assert dataset.audit["targets/test/tied_in_id_order"] == 1
    assert len(as_tensors(dataset.splits["train"])["user"].unique()) == 2
    with pytest.raises(SettingError, match=r"data\.min_rating needs a log"):
        read(tmp_path, min_rating=3)
    write(tmp_path, {"train/a.csv": 'history_item_id,item_id\n"[0, 1",1\n'})
    with pytest.raises(DataError, match="Write a list of item ids"):
        read(tmp_path)


def test_a_folder_with_two_logs_asks_which(tmp_path):
    write(tmp_path, PUBLISHED["movielens"] | PUBLISHED["recbole"])
    with pytest.raises(DataError, match=r"ratings\.csv, shop\.inter\. Name the log itself"):
        read(tmp_path)
