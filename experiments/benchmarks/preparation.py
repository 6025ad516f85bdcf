"""Preparing generated reviews in the layout of Amazon 2018, from the gzipped files to the stored splits.

python experiments/benchmarks/preparation.py [--reviews N ...] [--keep FOLDER]
"""

import argparse
import gzip
import json
import multiprocessing
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

_REVIEWS_AT_ONCE = 200_000
_REVIEWS_FOR_A_USER, _REVIEWS_FOR_AN_ITEM = 8, 25
_YEARS_2010_TO_2018 = 14_610, 17_800  # in days


def generate(folder: Path, reviews: int) -> None:
    """Activity and popularity are skewed, times are whole days, and a line has about 600 bytes."""
    random = np.random.default_rng(reviews)
    words = np.array(
        ["".join(random.choice(list("aeioubcdlmnrst"), random.integers(2, 9))) for _ in range(5000)]
    )

    def texts(count: int, mean_words: int) -> pl.Series:
        return pl.Series(
            [" ".join(random.choice(words, random.geometric(1 / mean_words))) for _ in range(count)]
        )

    def ids(prefix: str, numbers: np.ndarray, digits: int) -> pl.Series:
        return prefix + pl.Series(numbers).cast(pl.String).str.zfill(digits)

    prose, phrases = texts(20_000, 60), texts(20_000, 4)
    items, users = reviews // _REVIEWS_FOR_AN_ITEM, reviews // _REVIEWS_FOR_A_USER

    def drawn(pool: pl.Series, count: int) -> pl.Series:
        return pool.gather(random.integers(len(pool), size=count))

    with gzip.open(folder / "meta_Generated.json.gz", "wb", compresslevel=1) as file:
        metadata = {
            "category": pl.select(pl.concat_list(pl.lit("Shop"), drawn(phrases[:30], items))).to_series(),
            "description": drawn(prose, items),
            "title": drawn(phrases, items) + " &amp; " + drawn(phrases, items),
            "asin": ids("B", np.arange(items), 9),
        }
        file.write(pl.DataFrame(metadata).write_ndjson().encode())
    with gzip.open(folder / "Generated.json.gz", "wb", compresslevel=1) as file:
        for start in range(0, reviews, _REVIEWS_AT_ONCE):
            count = min(_REVIEWS_AT_ONCE, reviews - start)
            lines = {
                "overall": random.integers(1, 6, count).astype(float),
                "verified": random.random(count) < 0.8,
                "reviewerID": ids("A", (users * random.random(count) ** 2).astype(int), 13),
                "asin": ids("B", (items * random.random(count) ** 3).astype(int), 9),
                "reviewerName": drawn(phrases, count),
                "reviewText": drawn(prose, count),
                "summary": drawn(phrases, count),
                "unixReviewTime": 86_400 * random.integers(*_YEARS_2010_TO_2018, count),
            }
            file.write(pl.DataFrame(lines).write_ndjson().encode())


def prepare_folder(folder: Path, scratch: Path) -> None:
    from vrec.data.settings import DataSettings
    from vrec.data.sources import locate
    from vrec_platform.prepare import file_digests, prepare
    from vrec_platform.store import Store

    settings = DataSettings(path=str(folder), min_user_events=5, min_item_events=5)
    source = locate(settings)
    report = prepare(source, settings, file_digests(source), Store(scratch)).report
    (scratch / "report.json").write_text(json.dumps(report))


def measure(folder: Path) -> dict[str, float]:
    """Of a new process and all that it starts, imports and Ray included. Shared pages count once."""
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("spawn").Process(
            target=prepare_folder, args=(folder, Path(scratch))
        )
        started, peak = time.monotonic(), 0
        process.start()
        while process.is_alive():
            with suppress(psutil.Error):
                family = psutil.Process().children(recursive=True)
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            process.join(0.5)
        seconds, report = time.monotonic() - started, json.loads((Path(scratch) / "report.json").read_text())
    kept = {name: report[name] for name in ("events/read", "events/kept", "items", "rows/train")}
    return {"seconds": seconds, "peak_gib": peak / 2**30} | kept


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--reviews", type=int, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--keep", type=Path, help="a folder that keeps the generated files for next time")
    options, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as temporary:
        for size in options.reviews:
            place = (options.keep or Path(temporary)) / str(size)
            if not place.exists():
                (draft := place.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
                generate(draft, size)
                draft.rename(place)
            figures[size] = measure(place)
    print(json.dumps(figures, indent=2))
