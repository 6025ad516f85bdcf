"""A method: its settings, and the stages that they call for."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from vrec.methods.interface.stages import Stage
from vrec.settings import Settings


@dataclass(frozen=True)
class Facts:
    """What a method may know of its run while it plans."""

    has_categories: bool
    has_initial_weights: bool = False  # if so, its stages may ask for the input INITIAL


class Method(Settings):
    """Its fields are the sections that it adds to a recipe."""

    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """Named groups of settings, which a recipe selects with `preset`."""

    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ()
    """The keys and sections that may change after training."""

    @abstractmethod
    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        """The stages in running order. The last is a `RankingStage`, and gives the run's recommender."""

    def misfit(self, trained: Method) -> str | None:
        """Why weights that were trained under the settings `trained` cannot serve these, if they cannot."""
        return "this method takes no weights from another run"

    @property
    def fits_any_catalogue(self) -> bool:
        """Whether its weights mean anything for other items."""
        return False

    def check_inference(self, trained: Self) -> None:
        """Refuse values of INFERENCE_SETTINGS that a model trained under `trained` cannot serve."""

    def labels(self) -> list[str]:
        """What sets this model apart from the published one. It is stated beside every result."""
        return []

    def checked(self, k: int) -> Self:
        """Refuse now what would fail later, and pin what could change, such as a backbone's revision.

        The recommender will be asked for `k` items.
        """
        return self
