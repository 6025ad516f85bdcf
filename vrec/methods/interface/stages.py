"""The three kinds of stage.

A stage sees its own fields and the inputs that it names, and nothing else. That is what lets the
platform reuse its output whenever those, and its code, are unchanged.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from vrec.data.catalogue import Catalogue
from vrec.methods.interface.objective import Objective, Schedule
from vrec.methods.interface.recommender import Recommender
from vrec.model.memory import run_within_memory
from vrec.settings import Settings
from vrec.tensors import Tensors, concatenated, row_count, take

INITIAL = "initial"
"""The input that holds the weights of the run named by `init_from`."""


class Inputs:
    """The catalogue, and by name the `train` and `valid` rows and earlier outputs. Each loads lazily."""

    def __init__(
        self, catalogue: Callable[[], Catalogue], tensors: Mapping[str, Callable[[], Tensors]]
    ) -> None:
        self._load_catalogue, self._loaders = catalogue, tensors
        self._loaded: dict[str, Tensors] = {}

    @cached_property
    def catalogue(self) -> Catalogue:
        return self._load_catalogue()

    def __getitem__(self, name: str) -> Tensors:
        if name not in self._loaded:
            self._loaded[name] = self._loaders[name]()
        return self._loaded[name]


@dataclass(frozen=True)
class Output:
    tensors: Tensors
    report: dict[str, float] = field(default_factory=dict)  # figures to track


class Stage(Settings):
    name: str

    @property
    @abstractmethod
    def needs(self) -> tuple[str, ...]:
        """The inputs that it reads besides the catalogue. The test rows are never on offer."""


class RankingStage(Stage):
    """A stage after which there is something to evaluate."""

    @property
    def thinks(self) -> bool:
        """Whether its recommender is a `LatentRecommender` with at least one step."""
        return False

    @abstractmethod
    def recommender(self, inputs: Inputs, output: Tensors) -> Recommender: ...

    def export(self, inputs: Inputs, folder: Path) -> dict[str, Tensors]:
        """What `restore` needs besides the catalogue and training counts. It may add files to `folder`."""
        return {self.name: inputs[self.name]}

    def restore(self, inputs: Inputs, folder: Path) -> Recommender:
        return self.recommender(inputs, inputs[self.name])


class FitStage(Stage):
    """A computation that runs once, in one process."""

    @abstractmethod
    def fit(self, inputs: Inputs) -> Output: ...


class RowMapper(nn.Module):
    """A model that maps a batch of rows to as many rows of results."""

    def forward(self, rows: Tensors) -> Tensors:
        raise NotImplementedError

    def estimate_row_bytes(self, rows: Tensors) -> Tensor:
        """Return the device memory [B] that each of `rows` needs, or zeros if it is negligible."""
        return torch.zeros(row_count(rows), dtype=torch.long)

    def __call__(self, rows: Tensors) -> Tensors:
        """Apply `forward` to as many of `rows` at a time as fit the device's memory."""
        forward, device = super().__call__, next(iter(rows.values())).device
        row_bytes = self.estimate_row_bytes(rows)
        return concatenated(run_within_memory(lambda chunk: forward(take(rows, chunk)), row_bytes, device))


class MapStage(Stage):
    """A model applied to many rows in parallel, without gradients."""

    @abstractmethod
    def rows(self, inputs: Inputs) -> Tensors: ...

    @abstractmethod
    def mapper(self, inputs: Inputs) -> RowMapper: ...

    def finish(self, inputs: Inputs, results: Tensors) -> Output:
        """The output, given the results for all rows in their order."""
        return Output(results)


class TrainStage(Stage):
    """Gradient descent with validation after each epoch. Its output is the best epoch's weights.

    Unless it is a `RankingStage` too, its schedule must select by loss.
    """

    schedule: Schedule
    seed: int

    @abstractmethod
    def objective(self, inputs: Inputs) -> Objective: ...

    @property
    @abstractmethod
    def is_stochastic(self) -> bool:
        """Whether it draws dropout or noise, which alone makes its result depend on how a batch is sliced."""

    def rows(self, inputs: Inputs, split: str) -> Tensors:
        """What the objective reads for `train` or `valid`."""
        return inputs[split]

    def seeded_objective(self, inputs: Inputs) -> Objective:
        torch.manual_seed(self.seed)
        return self.objective(inputs)
