"""The study file."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from vrec.settings import Settings


class Dimension(Settings):
    """One searched setting. A plain list stands for `{choices: list}`."""

    choices: tuple[Any, ...] | None = Field(None, min_length=1)
    low: float | None = None
    high: float | None = None
    log: bool = False
    when: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = {}
    """Search it only where each of these earlier keys took one of these values."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return {"choices": value} if isinstance(value, list | tuple) else value

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        ends = [end for end in (self.low, self.high) if end is not None]
        if len(ends) != (2 if self.choices is None else 0):
            raise ValueError("give either a list of values, or low and high")
        if ends and (ends[0] > ends[1] or (self.log and ends[0] <= 0)):
            raise ValueError("low must not exceed high, and must be above 0 on a log scale")
        return self


class PruningSettings(Settings):
    grace_epochs: int = Field(1, ge=1)
    """Epochs of its last stage that every trial gets."""
    reduction: int = Field(2, ge=2)
    """ASHA lets one in this many go on at each rung."""


class StudySettings(Settings):
    name: str = Field(min_length=1, max_length=250)
    """The study's name in MLflow. Unset: the file's."""
    experiment: str = Field("vrec", min_length=1, max_length=250)
    """The MLflow experiment that holds the study and its trials."""
    description: str = ""
    """Opens the report."""
    recipe: str
    """The recipe of every trial: a packaged name, or a path from the study file."""
    set: dict[str, Any] = {}
    """Overrides for every trial."""
    variants: dict[str, dict[str, Any] | None] = {}
    """Named groups of overrides. One with its own `recipe` keeps the other's data, evaluation and train."""
    grid: dict[str, Annotated[tuple[Any, ...], Field(min_length=1)]] = {}
    """Every variant is run at every combination of these values."""
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = ()
    """Every configuration is run with each. A search uses the first, and repeats its choice with the rest."""
    search: dict[str, Dimension] = {}
    """What Optuna searches: for each key, a list of values or `{low, high, log}`."""
    trials: int | None = Field(None, ge=1, le=10_000)
    """How many trials a search has. Raise it to extend the search."""
    metric: str = Field("valid/ndcg_at_10", pattern=r"^valid/(title_)?(recall|ndcg|mrr)_at_[1-9][0-9]*$")
    """The validation metric that chooses the best, and that prunes."""
    pruning: PruningSettings | None = PruningSettings()
    """`null` lets every trial of a search finish. A grid is never pruned."""
    test: Literal["all", "best"] = "all"
    """Score every trial of a grid on test, or each variant's best point. A search scores only its best."""
    concurrency: int | None = Field(None, ge=1)
    """The most trials at a time. Unset: as many as the cluster holds."""
    unshared: tuple[str, ...] = ()
    """Stages that every trial computes itself even if they are stored, so that they can be timed."""
    show: tuple[str, ...] = ()
    """Other metrics to report, such as `test/milliseconds_per_row`."""

    @model_validator(mode="after")
    def _a_grid_or_a_search(self) -> Self:
        if self.search and (self.grid or self.variants):
            raise ValueError("a study has either `search`, or `grid` and `variants`. Split it in two")
        if bool(self.search) != (self.trials is not None):
            raise ValueError(
                "`search` needs `trials`, and a grid runs all of its points. Set both or neither"
            )
        if len(frozenset(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` lists a seed twice. Remove one")
        for place, (key, dimension) in enumerate(self.search.items()):
            if not dimension.when.keys() <= {*list(self.search)[:place]}:
                raise ValueError(f"search.{key}.when may name only keys that are searched above it")
        return self
