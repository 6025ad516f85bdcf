"""Intervals that respect that one user's rows are not independent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
_DRAWS_AT_ONCE = 10_000_000


def user_totals(values: ArrayLike, users: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For `values` [figures, rows], each user's sums [users, figures] and number of rows [users]."""
    _, numbers = np.unique(np.asarray(users), return_inverse=True)
    return np.stack([np.bincount(numbers, row) for row in np.asarray(values, float)], 1), np.bincount(numbers)


def resampled_means(values: ArrayLike, users: ArrayLike) -> np.ndarray:
    """[RESAMPLES, figures]: the means over rows of `values` [figures, rows] when whole users are redrawn."""
    sums, sizes = user_totals(values, users)
    random, count = np.random.default_rng(0), len(sizes)
    means = []
    # A resample is how often it draws each user, so one matrix product serves every figure.
    for batch in np.array_split(
        np.arange(RESAMPLES), min(RESAMPLES, 1 + RESAMPLES * count // _DRAWS_AT_ONCE)
    ):
        draws = np.stack([np.bincount(random.integers(count, size=count), minlength=count) for _ in batch])
        means.append(draws.astype(float) @ sums / (draws @ sizes)[:, None])
    return np.concatenate(means)


def mean_intervals(values: ArrayLike, users: ArrayLike) -> list[tuple[float, float]]:
    """The 95% bootstrap interval of the mean of each line of `values` [figures, rows].

    The differences between two runs' row scores give the paired interval.
    """
    if len(np.unique(np.asarray(users))) < 2:  # one user says nothing of the others
        return [(-1.0, 1.0)] * len(np.asarray(values))
    return [
        (low, high)
        for low, high in np.percentile(resampled_means(values, users), [2.5, 97.5], axis=0).T.tolist()
    ]


def p_values(differences: ArrayLike, users: ArrayLike) -> list[float]:
    """A two-sided t-test by user that the mean of each line of `differences` [figures, rows] is zero.

    Where each user has one row, it is the ordinary paired t-test.
    """
    from scipy import stats

    sums, sizes = user_totals(differences, users)
    count, means = len(sizes), sums.sum(0) / sizes.sum()
    if count < 2:
        return [1.0] * len(means)
    # The standard error of a ratio of sums over independent users.
    errors = np.sqrt(np.square(sums - sizes[:, None] * means).sum(0) * count / (count - 1)) / sizes.sum()
    return (2 * stats.t.sf(np.abs(means) / np.maximum(errors, 1e-300), count - 1)).tolist()


def holm(p: Sequence[float]) -> list[float]:
    """Holm's correction: the i-th smallest of n counts n − i + 1 times, and never less than a smaller one."""
    order = np.argsort(p)
    corrected = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return corrected[np.argsort(order)].tolist()
