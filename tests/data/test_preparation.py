"""Filters, rows, splits and the audit."""

from collections import Counter

import polars as pl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.data.files import CATALOGUE, DAY, EVENTS, ITEMS, LOG, load, table
from vrec.data.dataset import as_tensors
from vrec.data.examples import sample
from vrec.errors import DataError
from vrec.tensors import PAD


def test_a_log_becomes_windows_split_by_time(tmp_path):
    dataset = load(tmp_path, history_length=2)
    assert dataset.items.rows() == ITEMS
    assert [len(rows) for rows in dataset.splits.values()] == [16, 2, 2]
    assert dataset.splits["test"].rows() == [("u1", [2, 0], 1, False), ("u0", [1, 2], 0, False)]
    assert as_tensors(dataset.splits["train"])["history"][:3].tolist() == [[PAD, 0], [PAD, 2], [0, 1]]


def plain_rows(events, least_user, least_item, length):
    """LatentR3's preparation, step by step."""
    while True:
        users, items = (Counter(event[column] for event in events) for column in (0, 1))
        kept = [event for event in events if users[event[0]] >= least_user and items[event[1]] >= least_item]
        if kept == events:
            break
        events = kept
    rows = []
    for user in users:
        own = sorted((event for event in events if event[0] == user), key=lambda event: event[2])
        for place in range(1, len(own)):
            history = [event[1] for event in own[:place]][-length:]
            rows.append((own[place][2], (user, history, own[place][1], own[place][2] == own[place - 1][2])))
    return [row for _, row in sorted(rows, key=lambda row: row[0])]


@given(
    st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("uvwxyz"), st.integers(0, 5)), min_size=15),
    st.integers(1, 4),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_rows_are_those_of_a_plain_procedure_and_every_event_is_counted(
    tmp_path_factory, events, least_user, least_item, length
):
    expected = plain_rows(events, least_user, least_item, length)
    assume(expected)
    files = table("user,item,time", events), table("item,title", zip("uvwxyz", "UVWXYZ", strict=True))
    settings = {"min_user_events": least_user, "min_item_events": least_item, "history_length": length}
    dataset = load(tmp_path_factory.mktemp("log"), *files, **settings)
    ids, audit = dataset.items["item"], dataset.audit
    rows = pl.concat(dataset.splits.values()).rows()
    assert [(user, [ids[n] for n in history], ids[n], tied) for user, history, n, tied in rows] == expected
    assert audit["rows/train"] == len(expected) * 8 // 10
    dropped = sum(count for name, count in audit.items() if name.startswith("events/dropped/"))
    assert audit["events/read"] == len(events) == dropped + audit["users"] + len(rows)


def test_each_dropped_line_is_counted_under_its_reason(tmp_path):
    events = LOG + ",7,5\nu1,,5\nu1,7,NA\nu1,gone,5\nu1,bare,5\n"
    audit = load(tmp_path, events, CATALOGUE + "bare,,film\n,Nameless,\n7,NA,film\nnew,New,\n").audit
    assert {name: count for name, count in audit.items() if "dropped" in name} == {
        **{
            f"events/dropped/{why}": 1
            for why in ("no_user", "no_item", "no_time", "unlisted_item", "no_title")
        },
        **{f"item_table/dropped/{why}": 1 for why in ("no_id", "no_title", "repeated")},
    }
    assert (audit["events/read"], audit["events/kept"], audit["item_table/read"], audit["items"]) == (
        27,
        22,
        7,
        4,
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"since": "2030-01-01"},
        {"until": "2020-01-01"},
        {"min_rating": 4},
        {"min_user_events": 12},
        {"min_item_events": 9},
    ],
)
def test_a_filter_that_leaves_nothing_is_named(tmp_path, setting):
    events = table("user,item,time,rating", [(*event, "3,5") for event in EVENTS])
    with pytest.raises(DataError, match=rf"each of the last 22 [^.]*data\.{next(iter(setting))}"):
        load(tmp_path, events, **setting)


def test_the_window_widens_until_it_holds_enough_items(tmp_path):
    last = EVENTS[0][2]
    events = [
        ("u", item, last - 100 * DAY * age + n)
        for age, item in enumerate(["x", "7", "007"])
        for n in range(9)
    ]
    kept = [
        load(tmp_path, table("user,item,time", events), since="2024-03-01", min_items=count).audit[
            "events/kept"
        ]
        for count in (1, 2, 3, 4)
    ]
    assert kept == [9, 18, 27, 27]


def test_the_audit_of_targets_on_a_worked_example(tmp_path):
    users = {"a": [("9", 1), ("2", 2), ("9", 3), ("10", 3)], "b": [("2", 1), ("9", 2), ("2", 2)]}
    events = table("user,item,time", [(user, *event) for user, own in users.items() for event in own])
    audit = load(tmp_path, events, "item,title\n2,Same\n9,Other\n10,Same\n", split="leave_one_out").audit
    assert {name.removeprefix("targets/test/"): n for name, n in audit.items() if "targets/test" in name} == {
        "tied": 2,
        "tied_in_id_order": 1,
        "sharing_a_title": 2,
        "unseen_in_training": 1,
        "in_their_history": 1,
    }
    assert [audit[f"rows/{split}"] for split in ("train", "valid", "test")] == [1, 2, 2]


def test_a_record_with_none_of_the_columns_is_counted_too(tmp_path):
    audit = load(tmp_path, LOG.replace("time\n", "time,note\n") + ",,,hello\n").audit
    assert (audit["events/read"], audit["events/dropped/no_user"]) == (23, 1)


def test_held_out_targets_change_neither_the_catalogue_nor_the_training_rows(tmp_path):
    other = [(user, "x" if place < 4 else item, time) for place, (user, item, time) in enumerate(EVENTS)]
    before, after = load(tmp_path), load(tmp_path, table("user,item,time", other))
    assert after.items.equals(before.items)
    same = {split: rows.equals(before.splits[split]) for split, rows in after.splits.items()}
    assert same == {"train": True, "valid": False, "test": False}


def test_samples_are_seeded_and_nested():
    rows = pl.DataFrame({"n": range(100)})
    small, large, other = (
        sample(rows, limit, seed)["n"].to_list() for limit, seed in ((10, 0), (30, 0), (10, 1))
    )
    assert small == sorted(small) == sample(rows, 10, 0)["n"].to_list() != other
    assert set(small) < set(large)
