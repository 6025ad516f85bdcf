"""The store's own note of which files each run needs, so that cleaning never has to guess."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from vrec_platform.observer import Observer
from vrec_platform.records import FORMAT, Record
from vrec_platform.steps import Claim, Step
from vrec_platform.storage import require_known_format
from vrec_platform.store import Store, manifest_name

HOLDINGS = "runs"


class Holdings(Observer):
    """One run's. A name is that of a file or, for a stage's checkpoints, what theirs have in common."""

    def __init__(self, store: Store, run_id: str) -> None:
        super().__init__()
        self.file, self._store = f"{HOLDINGS}/{run_id}.json", store
        self.names: set[str] = set()
        if store.exists(self.file):
            stored = json.loads(store.read(self.file))
            require_known_format(stored["format"], store.location)
            self.names = set(stored["names"])

    def claiming(self, claim: Claim) -> Claim:
        @contextmanager
        def held(step: Step) -> Iterator[bool]:
            self._hold([manifest_name(step.name, step.key), f"checkpoints/{step.checkpoint_label}"])
            with claim(step) as forced:
                yield forced

        return held

    def finished(self, record: Record, *, reused: bool) -> None:
        self._hold(f"blobs/{blob}" for blob in record.files.values())

    def _hold(self, names: Iterable[str]) -> None:
        self.names.update(names)
        self._store.write(self.file, json.dumps({"format": FORMAT, "names": sorted(self.names)}).encode())
