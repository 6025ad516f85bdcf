"""A generated shop of invented books, for trying the pipeline. Scores on it say nothing about real data."""

from itertools import product

import numpy as np
import polars as pl

SHELVES = {
    "Mystery": ("Alibi", "Witness", "Cipher", "Verdict"),
    "Space": ("Orbit", "Nebula", "Comet", "Signal"),
    "Cooking": ("Pantry", "Oven", "Harvest", "Supper"),
    "Travel": ("Harbour", "Compass", "Caravan", "Summit"),
    "History": ("Empire", "Treaty", "Dynasty", "Archive"),
    "Nature": ("Meadow", "Glacier", "Heron", "Forest"),
}
ADJECTIVES = ("Silent", "Golden", "Distant")
VOLUMES = 4
USERS = 900
_FIRST_DAY = 19_723  # of 2024, counted from 1970
NEXT_VOLUME, SAME_SHELF = 0.55, 0.35  # otherwise a reader picks from the whole shop


def generate(seed: int = 0) -> dict[str, pl.DataFrame]:
    """`items` (item, title, category) and `events` (user, item, time), in nanoseconds over the year 2024.

    Readers tend to go on with a series, or else to stay on their favourite shelf. The last volume of
    every third series is titled "Collected Tales", so that some items share a title.
    """
    books = [
        (_title(adjective, noun, volume), shelf)
        for shelf, nouns in SHELVES.items()
        for noun, adjective, volume in product(nouns, ADJECTIVES, range(1, VOLUMES + 1))
    ]
    ids = [f"book-{number:03}" for number in range(len(books))]
    items = pl.DataFrame(books, schema=["title", "category"], orient="row").with_columns(item=pl.Series(ids))

    random = np.random.default_rng(seed)
    appeal = random.gamma(2.0, size=len(books))
    shelves = np.arange(len(books)).reshape(len(SHELVES), -1)
    events = []
    for user in range(USERS):
        favourites, time, book = random.choice(shelves), random.uniform(0, 300), None
        for _ in range(random.integers(4, 11)):
            mood = random.random()
            if book is not None and book % VOLUMES < VOLUMES - 1 and mood < NEXT_VOLUME:
                book += 1
            else:
                choices = favourites if mood < NEXT_VOLUME + SAME_SHELF else shelves.ravel()
                book = int(random.choice(choices, p=appeal[choices] / appeal[choices].sum()))
            time += random.exponential(7)
            events.append((f"reader-{user:03}", ids[book], int((_FIRST_DAY + time) * 86_400e9)))
    return {"items": items, "events": pl.DataFrame(events, schema=["user", "item", "time"], orient="row")}


def _title(adjective: str, noun: str, volume: int) -> str:
    closes_third_series = adjective == ADJECTIVES[-1] and volume == VOLUMES
    return "Collected Tales" if closes_third_series else f"The {adjective} {noun}, Volume {volume}"
