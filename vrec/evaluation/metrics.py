"""Recall, NDCG and MRR for one target per row, by item and by title."""

from collections.abc import Iterable

import torch
from torch import Tensor

from vrec.methods.interface import Ranking
from vrec.tensors import PAD, Tensors

MISS = 0


def target_ranks(ranking: Ranking, targets: Tensor, titles: Tensor) -> Tensors:
    """Each target's `rank` among the items and `title_rank` among the distinct titles: from 1, or MISS.

    `titles` numbers each item's title.
    """
    same_title = (titles[ranking.title_items] == titles[targets, None]) & (ranking.title_items != PAD)
    return {"rank": _first(ranking.items == targets[:, None]), "title_rank": _first(same_title)}


def row_scores(ranks: Tensors, cutoffs: Iterable[int]) -> Tensors:
    """By item and by title: Recall@k = [rank ≤ k], NDCG@k = that / log2(rank + 1), MRR@k = that / rank."""
    scores = {}
    for prefix in ("", "title_") if "title_rank" in ranks else ("",):
        rank = ranks[f"{prefix}rank"].double()
        for k in cutoffs:
            hit = (rank != MISS) & (rank <= k)
            scores[f"{prefix}recall_at_{k}"] = hit.double()
            scores[f"{prefix}ndcg_at_{k}"] = torch.where(hit, 1 / torch.log2(rank + 1), 0.0)
            scores[f"{prefix}mrr_at_{k}"] = torch.where(hit, 1 / rank, 0.0)
    return scores


def coverage(items: Tensor, item_count: int) -> float:
    """The share of the catalogue that is in any of the lists `items` [rows, k]."""
    return len(items[items != PAD].unique()) / item_count


def _first(matches: Tensor) -> Tensor:
    return torch.where(matches.any(1), matches.to(torch.uint8).argmax(1) + 1, MISS)
