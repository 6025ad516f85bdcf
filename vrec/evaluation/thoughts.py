"""How alike different users' thoughts are, and a t-SNE map of them (Fig. 3a and 9)."""

import torch
import torch.nn.functional as F
from pydantic import SerializeAsAny
from torch import Tensor

from vrec.methods.interface import Inputs, LatentRecommender, MapStage, Output, RankingStage, RowMapper
from vrec.tensors import Tensors, evenly_spaced

_ROWS = 512
_POINTS_ON_THE_MAP = 1000


def homogeneity(thoughts: Tensor) -> Tensor:
    """For `thoughts` [rows, m, d], each step's mean cosine similarity between two rows."""
    units, rows = F.normalize(thoughts.double(), dim=-1), len(thoughts)
    # Σ_{i≠j} ⟨u_i, u_j⟩ = ‖Σ u_i‖² − Σ ‖u_i‖²
    return (units.sum(0).square().sum(-1) - units.square().sum((0, 2))) / max(1, rows * (rows - 1))


class _Portrayer(RowMapper):
    def __init__(self, recommender: LatentRecommender) -> None:
        super().__init__()
        self.recommender = recommender

    def forward(self, rows: Tensors) -> Tensors:
        return {
            name: part.float()
            for name, part in self.recommender.portray(rows["history"], rows["target"]).items()
        }


class PortrayThoughts(MapStage):
    """On evenly spaced validation rows. It places `thoughts`, `guidance` and `targets` in the plane."""

    ranker: SerializeAsAny[RankingStage]

    @property
    def needs(self) -> tuple[str, ...]:
        return (*self.ranker.needs, self.ranker.name, "valid")

    def rows(self, inputs: Inputs) -> Tensors:
        return evenly_spaced(inputs["valid"], _ROWS)

    def mapper(self, inputs: Inputs) -> RowMapper:
        recommender = self.ranker.recommender(inputs, inputs[self.ranker.name])
        assert isinstance(recommender, LatentRecommender)
        return _Portrayer(recommender)

    def finish(self, inputs: Inputs, results: Tensors) -> Output:
        from sklearn.manifold import TSNE

        steps = homogeneity(results["thoughts"]).tolist()
        report = {f"homogeneity/step_{step}": value for step, value in enumerate(steps, start=1)}
        report["homogeneity/last_step"] = steps[-1]

        widths = [part.shape[1] for part in results.values()]
        shown = evenly_spaced(results, max(1, _POINTS_ON_THE_MAP // sum(widths)))
        vectors = F.normalize(torch.cat(list(shown.values()), dim=1), dim=-1)
        count = vectors.shape[0] * vectors.shape[1]
        tsne = TSNE(perplexity=min(30, count - 1), max_iter=500, random_state=0)
        points = torch.from_numpy(tsne.fit_transform(vectors.flatten(0, 1).numpy())).unflatten(
            0, vectors.shape[:2]
        )
        return Output(
            {name: part.clone() for name, part in zip(results, points.split(widths, dim=1), strict=True)},
            report,
        )
