"""The items that can be recommended."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Catalogue:
    """An item's place in these lists is its number everywhere else."""

    ids: list[str]
    titles: list[str]
    categories: list[str | None]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def has_categories(self) -> bool:
        return len(set(self.categories)) > 1

    def title_numbers(self) -> Tensor:
        """For each item, a number that it shares with the items of the same title."""
        return _numbered(self.titles)

    def category_numbers(self) -> Tensor:
        """For each item, the number of its category. Items without one form a category together."""
        return _numbered(self.categories)

    def counts(self, items: Tensor) -> Tensor:
        """How often each item occurs in `items`."""
        return torch.bincount(items, minlength=len(self))


def _numbered(values: Sequence[str | None]) -> Tensor:
    numbers: dict[str | None, int] = {}
    return torch.tensor([numbers.setdefault(value, len(numbers)) for value in values])
