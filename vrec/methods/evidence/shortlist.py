"""Each history's likeliest items by a fixed rule, and the features by which a ranker tells them apart."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from vrec.data.catalogue import Catalogue
from vrec.methods.common.counts import decayed, unpacked
from vrec.methods.common.statistics import RELATIONS, SPACES
from vrec.tensors import PAD, Tensors

_VIEWS = (0.0, 0.6, 0.9)  # a history as its last item, its latest few, and nearly all alike
_RECENCY = 0.7


@dataclass(frozen=True)
class Shortlist:
    rough_scores: Tensor  # [B, items], the logarithm of the rule's score
    items: Tensor  # [B, K], best first
    features: Tensor  # [B, K, F]; the first is the rough score


class Shortlister:
    """It works on the CPU, from the output of `Summarise`."""

    def __init__(self, catalogue: Catalogue, tensors: Tensors, size: int) -> None:
        self._size, self._item_count = min(size, len(catalogue)), len(catalogue)
        self._relations = {name: unpacked(tensors, len(catalogue), f"{name}/") for name in RELATIONS}
        # The same counts, damped by the total of the candidate rather than of the history's item.
        self._to_candidates = [self._relations[name].T.tocsr() for name in ("after", "before")]
        self._met = self._relations["together"].sign()
        self._spaces = [tensors[f"{name}/vectors"] for name in SPACES]
        self._demand = tensors["demand"]
        self._words = unpacked(tensors, int(tensors["words/indices"].max()) + 1, "words/")
        self._items_of_words = self._words.T.tocsr()
        self._labels = torch.arange(len(catalogue)), catalogue.title_numbers(), catalogue.category_numbers()

    def __call__(self, histories: Tensor) -> Shortlist:
        histories = histories.cpu()
        last, latest, whole = views = [decayed(histories, d, self._item_count).astype("f4") for d in _VIEWS]
        step, together = self._relations["step"], self._relations["together"]
        one_step = latest @ step
        walks = [_shares(_dense(walk)) for walk in (one_step, one_step @ step, whole @ together @ together)]
        last_wording, wording = (_dense(view @ self._words @ self._items_of_words) for view in (last, whole))
        demand = _shares(self._demand[None, :, 1] + 1e-3)
        rough_scores = (walks[0] + 2 * walks[1] + walks[2] + 0.3 * demand + 0.2 * _shares(wording**3)).log()
        best, items = rough_scores.topk(self._size)

        strengths = [
            view @ self._relations[name] for name in ("after", "before", "together") for view in views
        ]
        strengths += [latest @ relation for relation in self._to_candidates]
        counts = [last @ self._relations["next"], whole.sign() @ self._met]
        features = [
            best,
            *((walk.gather(1, items) + 1e-4).log() for walk in walks),
            *((_at(strength, items) + 0.01).log() for strength in strengths),
            *(_at(count, items).log1p() for count in counts),
            last_wording.gather(1, items),
            wording.gather(1, items),
            *self._demand[items].log1p().unbind(2),
            *self._likenesses(histories, items),
            *(column[:, None].expand_as(best) for column in self._of_histories(histories)),
        ]
        return Shortlist(rough_scores, items, torch.stack(features, 2))

    def _likenesses(self, histories: Tensor, items: Tensor) -> list[Tensor]:
        """To the last item, to the history on average, and to its nearest item."""
        real = (histories != PAD)[:, None]
        weights = F.normalize(_RECENCY ** torch.arange(histories.shape[1]).flip(0) * real, p=1, dim=2)
        pairs = [vectors[items] @ vectors[histories].mT for vectors in self._spaces]
        pairs += [
            (labels[items][:, :, None] == labels[histories][:, None]).float() for labels in self._labels
        ]
        return [
            summary
            for likeness in pairs
            for summary in (
                likeness[:, :, -1],
                (likeness * weights).sum(2),
                likeness.masked_fill(~real, -1).amax(2),
            )
        ]

    def _of_histories(self, histories: Tensor) -> list[Tensor]:
        """How far a history can be trusted: its length, how alike its neighbours are, how known its end."""
        real, vectors = histories != PAD, self._spaces[0][histories]
        coherence = F.pad((vectors[:, 1:] * vectors[:, :-1]).sum(2) * real[:, :-1], (1, 0))
        lengths = real.sum(1)
        known = self._demand[histories[:, -1], :2].log1p()
        return [lengths.log(), coherence[:, -1], coherence.sum(1) / lengths, *known.unbind(1)]


def _at(matrix: sparse.csr_array, items: Tensor) -> Tensor:
    """`_dense(matrix).gather(1, items)`, at a cost that does not grow with the catalogue."""
    places = np.arange(len(items)).repeat(items.shape[1]), items.flatten().numpy().copy()
    wanted = sparse.csr_array((np.ones(items.numel(), np.float32), places), shape=matrix.shape)
    return torch.from_numpy((matrix * wanted)[places]).view(items.shape)


def _dense(matrix: sparse.sparray) -> Tensor:
    return torch.from_numpy(matrix.toarray())


def _shares(scores: Tensor) -> Tensor:
    return F.normalize(scores, p=1)
