"""A stage as the store sees it: exactly what its output depends on."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from vrec_platform.fingerprint import code_digest, digest
from vrec_platform.jobs import Listener
from vrec_platform.records import Product


@dataclass(frozen=True)
class Step:
    name: str
    settings: dict[str, Any]
    modules: Sequence[str]  # whose code computes it
    inputs: dict[str, str] | None  # None until the stages before it are finished
    compute: Callable[[Step, Listener], Product]

    @property
    def key(self) -> str:
        return self._digest(self.settings)

    @property
    def progress_key(self) -> str:
        """That of its checkpoints. Any number of workers may finish what another number began."""
        return self._digest({name: value for name, value in self.settings.items() if name != "slicing"})

    @property
    def checkpoint_label(self) -> str:
        return f"{self.name}-{self.progress_key}"

    def _digest(self, settings: dict[str, Any]) -> str:
        return digest([settings, self.inputs, code_digest(self.modules)])[:32]


type Claim = Callable[[Step], AbstractContextManager[bool]]
"""Held while a step is looked up and computed. It gives whether to compute the step even if it is stored."""


def forcing(names: Collection[str]) -> Claim:
    return lambda step: nullcontext(step.name in names)
