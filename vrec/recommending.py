"""A trained model that takes and returns its user's own item ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vrec.data.catalogue import Catalogue
from vrec.data.chains import inference_order
from vrec.errors import DataError, SettingError
from vrec.inference import ready_for_inference, rows_at_once
from vrec.methods.interface import Candidates, Check, Ranking, Recommender
from vrec.model import ragged
from vrec.settings import Settings
from vrec.tensors import PAD

MOST_RESULTS = 1000
type ItemId = str | int


@dataclass(frozen=True)
class Recommendation:
    id: str
    title: str
    score: float


class Protocol(Settings):
    """How the run was evaluated. Ranking in the same way gives the same lists."""

    history_length: int
    depth: int  # the k of its searches
    batch_size: int | None
    bf16: bool
    exclude_seen: bool = False


class Model:
    def __init__(
        self, recommender: Recommender, catalogue: Catalogue, protocol: Protocol, device: str | None = None
    ) -> None:
        """By default it runs on a GPU if there is one."""
        self.catalogue, self._recommender, self._protocol = catalogue, recommender, protocol
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._numbers = {id: number for number, id in enumerate(catalogue.ids)}
        ready_for_inference(recommender, self._device, torch.bfloat16 if protocol.bf16 else torch.float32)

    def recommend(
        self,
        histories: Iterable[Iterable[ItemId]],
        k: int = 10,
        *,
        exclude_seen: bool | None = None,
        candidates: Iterable[ItemId] | None = None,
        skip_unknown: bool = False,
    ) -> list[list[Recommendation]]:
        """For each history, oldest item first, its `k` best items; fewer only if no more are allowed.

        An empty history gets the items most chosen in training, scored by their count. An id that is not in
        the catalogue is an error, unless `skip_unknown`. `exclude_seen` defaults to that of the run.
        """
        if not 1 <= k <= MOST_RESULTS:
            raise SettingError(f"k cannot be {k}: it must be from 1 to {MOST_RESULTS}.")
        exclude_seen = self._protocol.exclude_seen if exclude_seen is None else exclude_seen
        numbered = [self._numbered(history, skip_unknown) for history in histories]
        recommender = self._recommender
        if candidates is not None:
            allowed = torch.zeros(len(self.catalogue), dtype=torch.bool, device=self._device)
            allowed[self._numbered(candidates, skip_unknown)] = True
            if not allowed.any():
                raise DataError("candidates: none of them is in the catalogue. Name some, or leave them out.")
            recommender = recommender.restricted(allowed)

        popular: list[Recommendation] = []
        if not all(numbered):
            counts = Candidates.everything(recommender.popularity.float()[None])
            (popular,) = self._named(recommender.select(counts, k), k)
        lists = [list(popular) for _ in numbered]
        for places, windows in self._batches(numbered):
            seen = (
                ragged.pad_sequences([numbered[place] for place in places]).to(windows)
                if exclude_seen
                else None
            )
            ranking = recommender.rank(windows, max(k, self._protocol.depth), excluded=seen)
            for place, items in zip(places, self._named(ranking, k), strict=True):
                lists[place] = items
        return lists

    def explain(self, history: Iterable[ItemId], *, skip_unknown: bool = False) -> list[list[Check]]:
        """For each reasoning step, what each verifier says. Empty without verifiers, or without a history."""
        batches = self._batches([self._numbered(history, skip_unknown)])
        return [step for _, windows in batches for step in self._recommender.explain(windows[0])]

    def _numbered(self, items: Iterable[ItemId], skip_unknown: bool) -> list[int]:
        if isinstance(items, str) or not isinstance(items, Iterable):
            raise DataError(f"{items!r} is not a list of item ids. One user's call is recommend([[id, id]]).")
        ids = [str(item) for item in items]
        unknown = [id for id in ids if id not in self._numbers]
        if unknown and not skip_unknown:
            raise DataError(
                f"Not in the model's catalogue: {', '.join(map(repr, unknown[:5]))}. Its ids look like "
                f"{self.catalogue.ids[:3]}. Correct them, or skip them with skip_unknown (--skip-unknown)."
            )
        return [self._numbers[id] for id in ids if id in self._numbers]

    def _batches(self, histories: Sequence[list[int]]) -> list[tuple[list[int], Tensor]]:
        """The places of the non-empty histories, and their latest items, batched as in evaluation."""
        places = torch.tensor([place for place, history in enumerate(histories) if history])
        if not len(places):
            return []
        latest_first = [history[::-1][: self._protocol.history_length] for history in histories if history]
        windows = ragged.pad_sequences(latest_first).flip(1).long()
        size = rows_at_once(self._protocol.batch_size, self._device.type)
        batches = inference_order({"history": windows}).split(size)
        return [(places[batch].tolist(), windows[batch].to(self._device)) for batch in batches]

    def _named(self, ranking: Ranking, k: int) -> list[list[Recommendation]]:
        ids, titles = self.catalogue.ids, self.catalogue.titles
        return [
            [
                Recommendation(ids[item], titles[item], score)
                for item, score in zip(items, scores, strict=True)
                if item != PAD
            ]
            for items, scores in zip(
                ranking.items[:, :k].tolist(), ranking.scores[:, :k].tolist(), strict=True
            )
        ]
