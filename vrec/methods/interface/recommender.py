"""How a trained method ranks. Choosing the top items and titles is done here, once for all methods."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vrec.data.catalogue import Catalogue
from vrec.errors import DivergenceError
from vrec.model.memory import run_within_memory
from vrec.tensors import PAD, Tensors, concatenated


@dataclass(frozen=True)
class Candidates:
    """Distinct items for each user, with their scores, in any order. Gaps are PAD."""

    items: Tensor  # [B, C]
    scores: Tensor  # [B, C]

    @staticmethod
    def everything(scores: Tensor) -> Candidates:
        """Candidates from the scores [B, items] of the whole catalogue."""
        return Candidates(torch.arange(scores.shape[1], device=scores.device).expand_as(scores), scores)

    def without(self, unwanted: Tensor) -> Candidates:
        return Candidates(self.items.masked_fill(unwanted, PAD), self.scores)


@dataclass(frozen=True)
class Check:
    """What one verifier says of one thought."""

    aspect: str
    group: list[str]  # the predicted category, or the most chosen titles of the predicted cluster
    probability: float  # of that group
    confidence: float  # c, how far it pulls the thought towards the group's prototype
    weight: float  # the router's


@dataclass(frozen=True)
class Ranking:
    """Each [B, k], best first, with PAD only where the allowed items run out."""

    items: Tensor
    scores: Tensor
    title_items: Tensor  # the best item of each of the first k distinct titles

    def updated(self, users: Tensor, part: Ranking) -> Ranking:
        pairs = zip(vars(self).values(), vars(part).values(), strict=True)
        return Ranking(*(old.index_copy(0, users, new) for old, new in pairs))


class Recommender(nn.Module):
    """A subclass scores candidates. Ties go to the item more popular in training, then the earlier."""

    popularity: Tensor
    titles: Tensor
    precedence: Tensor
    _allowed: Tensor | None = None

    def __init__(self, catalogue: Catalogue, train: Tensors) -> None:
        super().__init__()
        popularity, titles = catalogue.counts(train["target"]), catalogue.title_numbers()
        places = popularity.argsort(descending=True, stable=True).argsort()
        self.popularity = nn.Buffer(popularity, persistent=False)
        self.titles = nn.Buffer(titles, persistent=False)
        self.precedence = nn.Buffer(len(catalogue) - places, persistent=False)
        self._title_sizes = titles.bincount().sort(descending=True).values

    def candidates(self, histories: Tensor, k: int) -> Candidates:
        """`k` or more scored items, if it has them, for `histories` [B, items] with PAD on the left."""
        raise NotImplementedError

    def estimate_row_bytes(self, histories: Tensor, k: int) -> Tensor:
        """Return the device memory [B] that ranking each of `histories` needs, or zeros if negligible."""
        return torch.zeros(len(histories), dtype=torch.long)

    @torch.inference_mode()
    def rank(self, histories: Tensor, k: int, *, excluded: Tensor | None = None) -> Ranking:
        """Each user's best `k` items, passing over that user's `excluded` [B, any]."""

        def rank_chunk(chunk: slice) -> Tensors:
            rows, banned = histories[chunk], None if excluded is None else excluded[chunk]
            ranking = self.best(
                lambda users, depth: self.candidates(rows[users], depth), len(rows), k, banned
            )
            return vars(ranking)

        row_bytes = self.estimate_row_bytes(histories, k)
        return Ranking(**concatenated(run_within_memory(rank_chunk, row_bytes, self.titles.device)))

    def best(
        self, find: Callable[[Tensor, int], Candidates], count: int, k: int, excluded: Tensor | None
    ) -> Ranking:
        """As `rank`, for `count` users. `find` gives the candidates of some of them, to a given depth.

        Excluded items, and items that repeat a title, spoil places. Few do, so only the users whose lists
        fall short are searched again, deeper.
        """
        users, device = torch.arange(count, device=self.titles.device), self.titles.device
        banned = torch.full((count, 1), PAD, device=device) if excluded is None else excluded.sort().values
        depth, deepest = k if excluded is None else 2 * k, int(self._title_sizes[:k].sum()) + banned.shape[1]
        whole = None
        while len(users):
            found = find(users, depth)
            may_go_on = (found.items != PAD).sum(1).clamp(max=len(self.titles) - 1) >= depth
            if excluded is not None:
                places = torch.searchsorted(banned[users], found.items.contiguous()).clamp(
                    max=banned.shape[1] - 1
                )
                found = found.without(banned[users].gather(1, places) == found.items)
            part = self.select(found, k)
            whole = part if whole is None else whole.updated(users, part)
            users = users[(part.title_items == PAD).any(1) & may_go_on & (depth < deepest)]
            depth = min(2 * depth, deepest)
        assert whole is not None
        return whole

    def restricted(self, allowed: Tensor) -> Self:
        """This recommender, choosing only among the `allowed` [items]. Their scores stay as they were."""
        other = copy.copy(self)
        other._allowed = allowed
        return other

    def explain(self, history: Tensor) -> list[list[Check]]:
        """For each reasoning step about one `history` [items], what each verifier says, if there are any."""
        return []

    def select(self, candidates: Candidates, k: int) -> Ranking:
        if candidates.scores.isnan().any():
            raise DivergenceError("the model's scores are NaN")
        if self._allowed is not None:
            candidates = candidates.without(~self._allowed[candidates.items])
        # Any list as long as the k largest groups of same-titled items holds k titles.
        depth = min(int(self._title_sizes[:k].sum()), candidates.items.shape[1])
        order = self._sort_keys(candidates).topk(depth).indices
        short = (0, max(0, k - depth))
        items = F.pad(candidates.items.gather(1, order), short, value=PAD)
        scores = F.pad(candidates.scores.float().gather(1, order), short).masked_fill(
            items == PAD, -torch.inf
        )

        repeated = _repeats(self.titles[items]) | (items == PAD)
        firsts = repeated.to(torch.uint8).argsort(dim=1, stable=True)[:, :k]
        return Ranking(items[:, :k], scores[:, :k], items.masked_fill(repeated, PAD).gather(1, firsts))

    def _sort_keys(self, candidates: Candidates) -> Tensor:
        """Score and precedence in one integer, so that `topk` breaks ties exactly, without a full sort."""
        bits = (candidates.scores.float() + 0.0).view(torch.int32)  # adding 0 turns −0 into +0
        in_float_order = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
        keys = (in_float_order << 32) + self.precedence[candidates.items]
        return keys.masked_fill(candidates.items == PAD, torch.iinfo(torch.long).min)


class LatentRecommender(Recommender):
    """A recommender that thinks before it ranks, and lets diagnostics replace its thoughts."""

    reasoning_steps: int

    def think(self, histories: Tensor) -> Tensor:
        """The thoughts [B, m, d] as the model goes on to read them."""
        raise NotImplementedError

    def portray(self, histories: Tensor, targets: Tensor) -> Tensors:
        """Vectors [B, any, d] to draw: `thoughts` before adjustment, `targets`, and any `guidance`."""
        raise NotImplementedError

    def candidates(self, histories: Tensor, k: int, thoughts: Tensor | None = None) -> Candidates:
        """As for any recommender; `thoughts` [B, m, d] take the place of the model's own."""
        raise NotImplementedError


def _repeats(values: Tensor) -> Tensor:
    """Whether each of `values` [B, C] occurred earlier in its row."""
    ordered, order = values.sort(dim=1, stable=True)
    same_as_previous = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    return torch.zeros_like(same_as_previous).scatter(1, order, same_as_previous)
