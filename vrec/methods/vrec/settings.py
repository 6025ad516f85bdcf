"""Settings of VRec's verifiers and of how they are trained."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from vrec.methods.interface import Schedule
from vrec.model.settings import MixtureSettings
from vrec.settings import Settings

Source = Literal["category", "title", "collaborative", "transitions"]


class Aspect(Settings):
    """One way of grouping items, and so one verifier. A plain `title` stands for `{source: title}`."""

    source: Source
    """Categories, or clusters of titles, of SASRec's embeddings or of the graph of transitions."""
    classes: int | None = Field(None, ge=2)
    """The number of k-means clusters. Unset: 25, or fewer if the catalogue cannot fill them."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _categories_are_given(self) -> Aspect:
        if self.source == "category" and self.classes is not None:
            raise ValueError("a category aspect takes its classes from the data; remove `classes`")
        return self

    @property
    def name(self) -> str:
        return self.source if self.classes is None else f"{self.source}_{self.classes}"


class VerifierSettings(MixtureSettings):
    aspects: tuple[Aspect, ...] | None = None
    """One verifier each, or `[]`. Unset: category (if any), title, collaborative (`fusion`: transitions)."""

    @field_validator("aspects")
    @classmethod
    def _distinct(cls, aspects: tuple[Aspect, ...] | None) -> tuple[Aspect, ...] | None:
        if aspects and len(set(aspects)) < len(aspects):
            raise ValueError("an aspect is listed twice; remove one, or give them different `classes`")
        return aspects

    @property
    def mixture(self) -> MixtureSettings:
        """A linear verifier has no width, so runs that differ only in that share their stages."""
        return MixtureSettings(**self.model_dump(exclude={"aspects"} if self.depth else {"aspects", "width"}))


class LossSettings(Settings):
    alpha: float = Field(1.0, ge=0)
    """α, the weight of negatives in L_v."""
    beta: float = Field(0.5, ge=0)
    """β, the weight of L_v in joint fine-tuning."""
    gamma: float = Field(0.5, ge=0)
    """γ, the weight of L_m; 0 removes monotonicity."""
    weigh_by_router: bool = False
    """Weigh the verifiers in L_v by the last step's router, as released, rather than equally."""
    monotonicity: Literal["hinge", "released"] = "hinge"
    """Eq. 13 and 14, or the released Σ exp(hinge) with weight βγ."""


class PretrainSchedule(Schedule):
    select: Literal["ndcg", "loss"] = "loss"
    mode: Literal["collected", "end_to_end"] = "collected"
    """Train on stored thoughts with L_v, or as released through the frozen model with L_r + L_v."""
    positives: Literal["generated", "all"] = "generated"
    """Rows whose target the warmed-up model generates (Algorithm 1), or all rows, as released."""
    min_positive_share: float = Field(0.1, ge=0, le=1)
    """Top up generated positives to this share of rows with those whose targets are likeliest."""


class JointSchedule(Schedule):
    positives: Literal["all", "collected"] = "all"
    """In L_v every row is a positive, or rows keep their flags from pre-training."""


def plain(schedule: Schedule) -> Schedule:
    """Without what a subclass adds, so that a stage's key holds only what that stage reads."""
    return Schedule(**schedule.model_dump(include=set(Schedule.model_fields)))
