"""Probes that spoil one input and rank again. A score that does not fall shows that the input is unused."""

from functools import cached_property, partial

import torch
from torch import Tensor

from vrec.methods.interface import Candidates, LatentRecommender, Ranking, Recommender

THOUGHT_PROBES = ("zeroed_thoughts", "mean_thoughts", "shuffled_thoughts")
_ROWS_FOR_MEAN = 512
_BATCH_FOR_MEAN = 32


def donors(users: Tensor, seed: int = 0) -> Tensor:
    """A permutation that gives each row a row of another user, unless one user has over half of them."""
    _, numbers = users.unique(return_inverse=True)
    shuffled_users = torch.randperm(len(users), generator=torch.Generator().manual_seed(seed))[numbers]
    order = shuffled_users.argsort(stable=True)
    return torch.empty_like(order).scatter(0, order, order.roll(len(order) // 2))


class Prober:
    def __init__(self, recommender: Recommender, train_histories: Tensor) -> None:
        self._recommender, self._train_histories = recommender, train_histories

    @torch.inference_mode()
    def rank(
        self, histories: Tensor, donor_histories: Tensor, k: int, excluded: Tensor | None = None
    ) -> dict[str, Ranking]:
        """The ranking under each probe that applies to the recommender."""
        model, count = self._recommender, len(histories)

        def by_popularity(users: Tensor, depth: int) -> Candidates:
            return Candidates.everything(model.popularity.float().expand(len(users), -1))

        def imposing(thoughts: Tensor, users: Tensor, depth: int) -> Candidates:
            assert isinstance(model, LatentRecommender)
            return model.candidates(histories[users], depth, thoughts[users])

        rankings = {
            "popularity": model.best(by_popularity, count, k, excluded),
            "shuffled_histories": model.rank(donor_histories, k, excluded=excluded),
        }
        if isinstance(model, LatentRecommender) and model.reasoning_steps:
            foreign = model.think(donor_histories)
            replacements = (torch.zeros_like(foreign), self._mean_thoughts.expand_as(foreign), foreign)
            for probe, thoughts in zip(THOUGHT_PROBES, replacements, strict=True):
                rankings[probe] = model.best(partial(imposing, thoughts), count, k, excluded)
        return rankings

    @cached_property
    def _mean_thoughts(self) -> Tensor:
        """Each step's mean thought [m, d] over evenly spaced training rows."""
        model = self._recommender
        assert isinstance(model, LatentRecommender)
        stride = max(1, len(self._train_histories) // _ROWS_FOR_MEAN)
        batches = (
            self._train_histories[::stride][:_ROWS_FOR_MEAN].to(model.titles.device).split(_BATCH_FOR_MEAN)
        )
        return torch.cat([model.think(batch).float() for batch in batches]).mean(0)
