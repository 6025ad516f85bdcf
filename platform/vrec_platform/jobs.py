"""What a worker is handed: a stage, and where its inputs are."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from vrec.errors import VrecError
from vrec.methods.interface import Inputs, Stage
from vrec_platform.compute import ComputeSettings
from vrec_platform.fingerprint import digest, sources
from vrec_platform.mailbox import Progress
from vrec_platform.records import Measurement
from vrec_platform.store import Store

type Listener = Callable[[Progress | Measurement], None]


@dataclass(frozen=True)
class Job[Kind: Stage]:
    stage: Kind
    store: Store
    blobs: dict[str, str]
    compute: ComputeSettings
    code: str = field(default_factory=lambda: digest(sources()))
    # Not in Ray's runtime environment, which appears on workers' command lines and in the job's metadata.
    hub_token: str | None = field(default_factory=lambda: os.environ.get("HF_TOKEN"), repr=False)

    def open_inputs(self) -> Inputs:
        """Return the stage's inputs, and give this process the driver's access to the Hugging Face Hub."""
        if self.code != digest(sources()):
            raise VrecError(
                "A worker runs other source code than the driver. Leave starting Ray to vrec, which sends "
                "its code along, or install the same code on every machine."
            )
        if self.hub_token is not None:
            os.environ["HF_TOKEN"] = self.hub_token
        return self.store.inputs(self.blobs)
