"""k-means that gives the same clusters on every run."""

import warnings
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor


def k_means(points: Tensor, clusters: int, seed: int, *, starts: int) -> tuple[Tensor, Tensor]:
    """The centres, and each point's cluster. With too few distinct points, some clusters stay empty."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    # Sums over threads vary in their last bits, and labels with them.
    with _threads().limit(limits=1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = KMeans(clusters, n_init=starts, random_state=seed).fit(points.cpu().numpy())
    return torch.from_numpy(fitted.cluster_centers_), torch.from_numpy(fitted.labels_).long()


@cache
def _threads() -> ThreadpoolController:
    """Finding the loaded libraries takes longer than a small fit."""
    return ThreadpoolController()
