"""Group labels: for each aspect, the group that each item belongs to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vrec.errors import SettingError
from vrec.methods.common.clustering import k_means
from vrec.methods.common.sequential import ITEM_EMBEDDINGS
from vrec.methods.common.statistics import STATISTICS, Summarise
from vrec.methods.common.titles import TITLE_EMBEDDINGS, embed_titles
from vrec.methods.interface import Facts, FitStage, Inputs, Output, Stage
from vrec.methods.sasrec import SASRec
from vrec.methods.vrec.settings import Aspect, Source, VerifierSettings
from vrec.model.settings import BackboneSource

DEFAULT_CLUSTERS = 25
_EMBEDDINGS = {  # the stage, and the tensor of its output
    "title": (TITLE_EMBEDDINGS, "embeddings"),
    "collaborative": ("sasrec", ITEM_EMBEDDINGS),
    "transitions": (STATISTICS, "together/vectors"),
}


def chosen_aspects(verifier: VerifierSettings, facts: Facts, behaviour: Source) -> tuple[Aspect, ...]:
    """By default: the category if there is one, title clusters, and clusters from the source `behaviour`."""
    if verifier.aspects is None:
        clusters = (Aspect(source="title"), Aspect(source=behaviour))
        return (Aspect(source="category"), *clusters) if facts.has_categories else clusters
    if not facts.has_categories and Aspect(source="category") in verifier.aspects:
        raise SettingError(
            "verifier.aspects lists category, but the items have no categories. Add a category column to "
            f"data.items, or set verifier.aspects=[title,{behaviour}]."
        )
    return verifier.aspects


def grouping(aspects: tuple[Aspect, ...], backbone: BackboneSource, sasrec: SASRec, seed: int) -> list[Stage]:
    """The stage `groups`, after those that it needs."""
    groups = GroupItems(name="groups", aspects=aspects, seed=seed)
    offered = (embed_titles(backbone), sasrec.stage(seed), Summarise(name=STATISTICS))
    return [*(stage for stage in offered if stage.name in groups.needs), groups] if aspects else []


class GroupItems(FitStage):
    """Its output `groups` [items, n] numbers each aspect's groups from 0, with none empty."""

    aspects: tuple[Aspect, ...]
    seed: int

    @property
    def needs(self) -> tuple[str, ...]:
        sources = {aspect.source for aspect in self.aspects}
        return tuple(stage for source, (stage, _) in _EMBEDDINGS.items() if source in sources)

    def fit(self, inputs: Inputs) -> Output:
        columns, report = [], {}
        for aspect in self.aspects:
            if aspect.source == "category":
                groups = inputs.catalogue.category_numbers()
            else:
                stage, name = _EMBEDDINGS[aspect.source]
                groups = self._cluster(inputs[stage][name], aspect)
            columns.append(groups)
            sizes = groups.bincount()
            report[f"{aspect.name}/classes"] = float(len(sizes))
            report[f"{aspect.name}/largest_share"] = float(sizes.max() / sizes.sum())
        return Output({"groups": torch.stack(columns, 1)}, report)

    def _cluster(self, embeddings: Tensor, aspect: Aspect) -> Tensor:
        points = F.normalize(embeddings)
        clusters = aspect.classes or max(2, min(DEFAULT_CLUSTERS, len(points) // 4))
        labels = torch.zeros(len(points), dtype=torch.long)
        if clusters <= len(points):
            _, labels = k_means(points, clusters, self.seed, starts=4)
        found, groups = labels.unique(return_inverse=True)
        if len(found) < (aspect.classes or 2):
            raise SettingError(
                f"verifier.aspects: the {len(points)} items do not form {clusters} {aspect.source} groups. "
                "Lower its `classes`, or leave this aspect out."
            )
        return groups
