"""Optuna's sampler and ASHA's rungs, rebuilt from the trials that a search has had so far."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from vrec_platform.overrides import format_value, parse_value
from vrec_platform.registry import Registry
from vrec_platform.study.design import Design, Trial
from vrec_platform.study.ledger import Entry, epoch_scores, final_score

_RANDOM_TRIALS = 8


class Space:
    def __init__(self, design: Design) -> None:
        self._design = design
        self.distributions = {key: self._distribution(key) for key in design.settings.search}

    def sample(self, numbers: Iterator[int], source: Any) -> dict[str, str]:
        """Tune's config for the next trial, drawn from the Optuna trial `source`."""
        drawn: dict[str, Any] = {}
        for key, kind in self.distributions.items():
            conditions = self._design.settings.search[key].when.items()
            if not all(
                other in drawn and drawn[other] in self._typed(other, *values) for other, values in conditions
            ):
                continue
            if isinstance(kind, CategoricalDistribution):
                drawn[key] = self._typed(
                    key, parse_value(key, source.suggest_categorical(key, kind.choices))
                )[0]
            elif isinstance(kind, IntDistribution | FloatDistribution):
                suggest = source.suggest_int if isinstance(kind, IntDistribution) else source.suggest_float
                drawn[key] = suggest(key, kind.low, kind.high, log=kind.log)
        number = source.user_attrs["number"] if "number" in source.user_attrs else next(numbers)
        return {"trial": Trial(params=drawn, seed=self._design.seeds[0], number=number).model_dump_json()}

    def point(self, trial: Trial) -> dict[str, Any]:
        """A trial's parameters as Optuna holds them."""
        choices = [
            key for key, kind in self.distributions.items() if isinstance(kind, CategoricalDistribution)
        ]
        return {key: format_value(value) if key in choices else value for key, value in trial.params.items()}

    def _distribution(self, key: str) -> BaseDistribution:
        dimension = self._design.settings.search[key]
        if dimension.choices is not None:
            return CategoricalDistribution(
                list(dict.fromkeys(map(format_value, self._typed(key, *dimension.choices))))
            )
        low, high = self._typed(key, dimension.low, dimension.high)
        return (IntDistribution if isinstance(low, int) else FloatDistribution)(low, high, log=dimension.log)

    def _typed(self, key: str, *values: Any) -> list[Any]:
        trials = [Trial(params=self._design.conditions(key) | {key: value}) for value in values]
        return [self._design.typed(trial).params[key] for trial in trials]


def searcher(
    design: Design, ended: Sequence[Entry], again: Sequence[Trial], registry: Registry
) -> OptunaSearch:
    """It knows the `ended` trials, proposes those in `again` first, and then new ones."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space, storage = Space(design), optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage, study_name="search", direction="maximize")
    for entry in ended:
        point, score = space.point(entry.trial), final_score(entry, design.settings.metric, registry)
        state = TrialState.FAIL if score is None else TrialState.COMPLETE
        kinds = {key: space.distributions[key] for key in point}
        study.add_trial(
            optuna.trial.create_trial(state=state, value=score, params=point, distributions=kinds)
        )
    for trial in again:
        study.enqueue_trial(space.point(trial), user_attrs={"number": trial.number})
    taken = {trial.number for trial in (*again, *(entry.trial for entry in ended))}
    numbers = iter(
        [number for number in range(len(taken) + (design.settings.trials or 0)) if number not in taken]
    )
    # With the first run's seed, a resumed search would draw its first random points again.
    sampler = optuna.samplers.TPESampler(
        seed=hash((design.seeds[0] or 0, len(taken))) % 2**32, n_startup_trials=_RANDOM_TRIALS
    )
    return OptunaSearch(
        partial(space.sample, numbers), "score", "max", sampler=sampler, study_name="search", storage=storage
    )


def scheduler(design: Design, ended: Sequence[Entry], registry: Registry) -> ASHAScheduler | None:
    pruning = design.settings.pruning
    if pruning is None:
        return None
    asha: Any = ASHAScheduler(
        "epoch",
        "score",
        "max",
        max_t=2**20,
        grace_period=pruning.grace_epochs,
        reduction_factor=pruning.reduction,
    )
    for entry in ended:
        past = SimpleNamespace(trial_id=entry.run.id)
        asha.on_trial_add(None, past)
        for epoch, score in enumerate(epoch_scores(entry, design.settings.metric, registry), start=1):
            asha.on_trial_result(None, past, {"epoch": epoch, "score": score})
    return asha
