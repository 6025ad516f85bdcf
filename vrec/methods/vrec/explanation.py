"""The verifiers' verdicts in the catalogue's words."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from vrec.data.catalogue import Catalogue
from vrec.methods.interface import Check
from vrec.model.verifiers import Verdict

_TYPICAL_TITLES = 3


@dataclass(frozen=True)
class Glossary:
    catalogue: Catalogue
    aspects: Sequence[str]
    groups: Tensor  # [items, n]

    def checks(self, verdict: Verdict, popularity: Tensor) -> list[list[Check]]:
        """The `verdict` on one user's thoughts [1, m, d], step by step."""
        log_probs, groups = verdict.log_probs[0].max(-1)
        by_popularity = popularity.cpu().argsort(descending=True, stable=True)
        return [
            [
                Check(
                    aspect=aspect,
                    group=self._describe(index, int(groups[step, index]), by_popularity),
                    probability=float(log_probs[step, index].exp()),
                    confidence=float(verdict.pull[0, step, index]),
                    weight=float(verdict.weights[0, step, index]),
                )
                for index, aspect in enumerate(self.aspects)
            ]
            for step in range(len(groups))
        ]

    def _describe(self, aspect: int, group: int, by_popularity: Tensor) -> list[str]:
        members = by_popularity[self.groups[by_popularity, aspect] == group].tolist()
        if self.aspects[aspect] == "category":
            return [self.catalogue.categories[members[0]] or "(no category)"]
        return list(dict.fromkeys(self.catalogue.titles[item] for item in members))[:_TYPICAL_TITLES]
