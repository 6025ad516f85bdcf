"""One small shop, and reading it back."""

import csv
import io

from vrec.data.assembly import assemble
from vrec.data.settings import DataSettings
from vrec.data.sources import locate

DAY = 86_400
ITEMS = [("007", "Bond, James", "film"), ("7", "NA", "film"), ("x", 'Two\nlines "quoted" 🎵', None)]
# Latest first, at noon, from 25 March 2024 back.
EVENTS = [(f"u{n % 2}", ("007", "7", "x")[n % 3], 1_711_368_000 - n * DAY) for n in range(22)]


def table(header, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header.split(","), *rows])
    return text.getvalue()


LOG, CATALOGUE = table("user,item,time", EVENTS), table("item_id,title,category", ITEMS)


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def read(path, block_bytes=2**20, **settings):
    settings = DataSettings(path=str(path), **settings)
    source = locate(settings)
    return assemble(source, source.read(block_bytes), settings)


def load(folder, events=LOG, items=CATALOGUE, name="events.csv", **settings):
    write(folder, {name: events, "catalogue.txt": items})
    return read(folder / name, items=str(folder / "catalogue.txt"), **settings)


def contents(dataset):
    return dataset.items.rows(), {name: rows.rows() for name, rows in dataset.splits.items()}
