"""`vrec clean`: freeing what no kept run needs."""

import re
import time
from dataclasses import dataclass

from vrec.errors import VrecError
from vrec_platform.holdings import HOLDINGS, Holdings
from vrec_platform.registry import Registry
from vrec_platform.store import Store, manifest_name

_SECONDS_UNTIL_ABANDONED = 24 * 3600
# The store may be a folder that holds other things too.
_OURS = re.compile(
    r"stages/\w+-[0-9a-f]{32}\.json"
    r"|checkpoints/\w+-[0-9a-f]{32}-(best_[0-9a-f]{32}_)?\d{10}\.safetensors"
    r"|blobs/[0-9a-f]{64}\.(safetensors|parquet|png)|runs/[0-9a-f]{32}\.json|\w+/\.[0-9a-f]{32}\.partial"
)


@dataclass(frozen=True)
class Freed:
    files: list[str]
    bytes: int


def clean(*, dry_run: bool = False) -> Freed:
    """Free what only deleted runs hold, and what a crash left behind over a day ago.

    A run that this MLflow does not know is kept: it may be someone else's, in a shared store.
    """
    store, registry = Store(), Registry()
    runs = registry.runs()
    if not dry_run and (running := [run for run in runs if run.status == "running"]):
        raise VrecError(
            f"Run {running[0].id} is running, and may be about to reuse a stage. Wait for its end."
        )
    deleted, kept, released = registry.deleted_ids(), set[str](), set[str]()
    for file in store.listing(HOLDINGS):
        if _OURS.fullmatch(f"{HOLDINGS}/{file.base_name}") and file.extension == "json":
            holdings = Holdings(store, run_id := file.base_name.removesuffix(".json"))
            (released if run_id in deleted else kept).update(holdings.names, [holdings.file])
    for stage, link in (pair for run in runs for pair in run.stages.items()):
        kept.update([manifest_name(stage, link.key)], (f"blobs/{blob}" for blob in link.files.values()))

    sizes = {}
    # Manifests go first and holdings last, so an interrupted cleaning leaves a sound store.
    for folder in ("stages", "checkpoints", "blobs", HOLDINGS):
        for file in store.listing(folder):
            name = f"{folder}/{file.base_name}"
            held_as = name.rpartition("-")[0] if folder == "checkpoints" else name
            abandoned = time.time() - file.mtime.timestamp() > _SECONDS_UNTIL_ABANDONED
            if _OURS.fullmatch(name) and held_as not in kept and (held_as in released or abandoned):
                sizes[name] = file.size
    for name in [] if dry_run else sizes:
        store.delete(name)
    return Freed(list(sizes), sum(sizes.values()))
