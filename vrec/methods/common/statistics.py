"""What a stretch of training rows says about items: which go together, and which are in demand."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from vrec.methods.common.counts import damped, decayed, packed
from vrec.methods.interface import FitStage, Inputs, Output
from vrec.tensors import Tensors

STATISTICS = "statistics"
RELATIONS = ("next", "after", "before", "together", "step")
SPACES = {"together": 96, "adjacent": 128, "lately": 48}  # and their ranks
_NEARNESS = 0.7  # what each place between two items leaves of their count
_MEMORIES = (np.inf, 0.15, 0.04, 0.01)  # the share of the rows over which a count fades to 1/e


def statistics(rows: Tensors, item_count: int) -> Tensors:
    """Of `rows`, oldest first: sparse `RELATIONS` [items, items], unit vectors in `SPACES`, and `demand`."""
    histories, targets = rows["history"], decayed(rows["target"][:, None], 1.0, item_count)
    ages = np.linspace(1, 0, len(histories))
    freshness = np.exp(-ages[:, None] / np.array(_MEMORIES))

    near = decayed(histories, _NEARNESS, item_count).T
    after = near @ targets
    mutual = {
        "together": _mutual(decayed(histories, 1.0, item_count).T @ targets, shrinkage=10),
        "adjacent": _mutual(decayed(histories, 0.3, item_count).T @ targets, shrinkage=3),
        "lately": _mutual(near @ sparse.diags_array(freshness[:, 1]) @ targets, shrinkage=1),
    }
    relations = {
        "next": decayed(histories, 0.0, item_count).T @ targets,
        "after": damped(after, 5),
        "before": damped(after.T, 5),
        "together": mutual["together"],
        "step": damped(after + after.T / 2, 5, power=1),  # of a random walk
    }
    tensors = {"demand": torch.from_numpy(targets.T @ freshness).float()}
    for name, matrix in relations.items():
        tensors |= packed(matrix.tocsr().astype(np.float32), f"{name}/")
    return tensors | {f"{name}/vectors": _spectrum(mutual[name], rank) for name, rank in SPACES.items()}


class Summarise(FitStage):
    """The `statistics` of all training rows, and the `words` of the titles."""

    @property
    def needs(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, inputs: Inputs) -> Output:
        return Output(
            statistics(inputs["train"], len(inputs.catalogue)) | _title_words(inputs.catalogue.titles)
        )


def _title_words(titles: list[str]) -> Tensors:
    """Sparse TF-IDF vectors [items, words] of unit length."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(token_pattern=r"\w+|\S", sublinear_tf=True, dtype=np.float32)
    return packed(sparse.csr_array(vectoriser.fit_transform(titles)), "words/")


def _mutual(counts: sparse.sparray, shrinkage: float) -> sparse.csr_array:
    """Counts in both directions, divided by the roots of both items' totals."""
    both = counts + counts.T
    scale = sparse.diags_array((both.sum(1) + shrinkage) ** -0.5)
    return (scale @ both @ scale).tocsr()


def _spectrum(matrix: sparse.csr_array, rank: int) -> Tensor:
    """Two steps through `matrix`, in its leading directions: items with like neighbours come out close."""
    from sklearn.utils.extmath import randomized_svd

    vectors, values, _ = randomized_svd(matrix.astype(np.float32), rank, n_iter=5, random_state=0)
    # An item that met no other would be left with rounding noise for a direction.
    return F.normalize(torch.from_numpy(vectors * values**2 * (matrix.sum(1) > 0)[:, None])).contiguous()
