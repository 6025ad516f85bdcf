"""Settings of the evaluation protocol."""

from typing import Annotated

from pydantic import Field

from vrec.settings import Settings

HEADLINE_CUTOFF = 10


class EvaluationSettings(Settings):
    cutoffs: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = Field((5, 10), min_length=1)
    """The k of Recall@k, NDCG@k, MRR@k and coverage."""
    exclude_seen: bool = False
    """Never recommend an item of the row's history, with any method, in validation and in test."""
    test: bool = True
    """Score the test split. Switch it off while you develop."""
    diagnostics: bool = True
    """Score the last split again with spoilt histories and thoughts, and by popularity alone."""
    thoughts: bool = True
    """For a model that reasons, measure how alike its thoughts are and draw them."""
    batch_size: int | None = Field(None, ge=1)
    """Rows in one pass of a search or of collection, for speed and memory. Unset: 64, or 512 on a GPU."""

    @property
    def headline(self) -> int:
        """The cutoff that selects the best epoch and leads the results."""
        return min(HEADLINE_CUTOFF, max(self.cutoffs))
