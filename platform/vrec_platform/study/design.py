"""A study file with its overrides: which trials there are, and each one's settings."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vrec.errors import SettingError
from vrec.methods import find_method
from vrec.methods.interface import Method
from vrec.settings import merged
from vrec_platform.config import Config
from vrec_platform.fingerprint import digest
from vrec_platform.overrides import Overrides, Values, flattened, format_value, nested, pairs, read_yaml
from vrec_platform.recipe import find_file, overridden, read_recipe
from vrec_platform.study.settings import StudySettings
from vrec_platform.validation import fields_of, validated

PACKAGED = Path(__file__).parent.parent / "studies"
MOST_TRIALS = 10_000
_LONGEST_NAME = 200
# They multiply a trial's cost, and a study can ask for them.
_WITHOUT_DIAGNOSTICS = {"evaluation": {"diagnostics": False, "thoughts": False}}


class Trial(BaseModel, frozen=True):
    variant: str = ""
    params: dict[str, Any] = {}
    seed: int | None = None
    number: int | None = None  # its place in a search

    @property
    def configuration(self) -> str:
        """Its name without its seed."""
        values = [
            f"{key}={value:.3g}"
            if self.number is not None and isinstance(value, float)
            else f"{key}={format_value(value)}"
            for key, value in self.params.items()
        ]
        head = self.variant if self.number is None else f"trial {self.number}"
        return ", ".join(filter(None, [head, *values])) or "base"

    @property
    def name(self) -> str:
        name = self.configuration
        name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}… {digest(name)[:12]}"
        return name + ("" if self.seed is None else f", seed {self.seed}")


@dataclass(frozen=True)
class Design:
    settings: StudySettings
    base: Values
    variants: dict[str, Values]  # each one's settings, before a point of the grid or the search

    @property
    def seeds(self) -> tuple[int | None, ...]:
        return self.settings.seeds or (None,)

    def values(self, trial: Trial) -> Values:
        own: Values = {"name": trial.name, "experiment": self.settings.experiment}
        own |= {} if trial.seed is None else {"seed": trial.seed}
        return overridden(self.variants[trial.variant], trial.params | own)

    def grid_trials(self) -> list[Trial]:
        """Seeds vary slowest, so that an unfinished study has every configuration once."""
        grid = self.settings.grid
        count = len(self.seeds) * len(self.variants) * math.prod(map(len, grid.values()))
        if count > MOST_TRIALS:
            raise SettingError(f"grid: {count:,} trials are more than {MOST_TRIALS:,}. Use `search` instead.")
        points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
        trials = [
            self.typed(Trial(variant=variant, params=point)) for variant in self.variants for point in points
        ]
        distinct = {trial.configuration: trial for trial in trials}.values()
        return [trial.model_copy(update={"seed": seed}) for seed in self.seeds for trial in distinct]

    def corners(self) -> Iterator[Trial]:
        """Trials that between them try each choice and each end of the search, to check those early."""
        search = self.settings.search
        values = {
            key: dimension.choices or (dimension.low, dimension.high) for key, dimension in search.items()
        }
        for key, candidates in values.items():
            yield from (
                Trial(params=self.conditions(key) | {key: value}, seed=self.seeds[0]) for value in candidates
            )

    def conditions(self, key: str) -> Values:
        """Values of other keys under which `key` is searched."""
        values: Values = {}
        for other, allowed in self.settings.search[key].when.items():
            values |= self.conditions(other) | {other: allowed[0]}
        return values

    def typed(self, trial: Trial) -> Trial:
        """With numbers and flags as their settings read them, rather than as text."""
        read = flattened(Config.from_values(self.values(trial)).values())
        simple = {key: read[key] for key in trial.params if isinstance(read.get(key), int | float)}
        return trial.model_copy(update={"params": trial.params | simple})


def read_study(study: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Design:
    """Overrides that name a key of the study file change the study; all others change every trial."""
    values, folder = dict(study) if isinstance(study, Mapping) else {}, Path()
    if not isinstance(study, Mapping):
        file = find_file(study, PACKAGED)
        values, folder = {"name": file.stem} | read_yaml(file), file.parent
    for_trials: Values = {}
    recipe_folder = folder
    for key, value in pairs(overrides):
        if key.partition(".")[0] in StudySettings.model_fields:
            values = _with_override(values, key, value)
            recipe_folder = Path() if key == "recipe" else recipe_folder
        else:
            for_trials = merged(for_trials, nested({key: value}))
    settings = validated(StudySettings, {"name": "study"} | values)
    varied = {**dict.fromkeys(settings.grid, "grid"), **dict.fromkeys(settings.search, "search")}
    for key in flattened(for_trials).keys() & varied.keys():
        raise SettingError(f"{key} is varied by this study. To narrow it, write {varied[key]}.{key}=[VALUE].")
    if settings.seeds and "seed" in for_trials:
        raise SettingError("seed is varied by this study. To narrow it, write seeds=[VALUE].")

    recipe = merged(_WITHOUT_DIAGNOSTICS, read_recipe(settings.recipe, recipe_folder))
    base = overridden(overridden(recipe, settings.set), for_trials)
    return Design(settings, base, _variants(settings, recipe, for_trials, folder))


def _with_override(values: Values, key: str, value: Any) -> Values:
    section, _, rest = key.partition(".")
    if section in ("grid", "search", "set", "variants") and not isinstance(
        values.get(section) or {}, Mapping
    ):
        raise SettingError(f"{section} must hold `key: value` lines. Correct the study file.")
    if section in ("grid", "search", "set") and rest:  # their keys keep their dots
        return values | {section: {**(values.get(section) or {}), rest: value}}
    if key == "variants" and isinstance(value, list):
        known = values.get("variants") or {}
        for name in [name for name in value if str(name) not in known]:
            raise SettingError(f"variants: there is no {name!r}. Choose from: {', '.join(known) or 'none'}.")
        return values | {"variants": {name: known[name] for name in value}}
    return merged(values, nested({key: value})) if rest else values | {key: value}


def _variants(settings: StudySettings, recipe: Values, for_trials: Values, folder: Path) -> dict[str, Values]:
    """An override passes a variant by if its method lacks the key, and another variant's has it."""
    changes = {name: dict(own or {}) for name, own in (settings.variants or {"": {}}).items()}
    shared: Values = {key: recipe[key] for key in ("data", "evaluation", "train", "seed") if key in recipe}
    recipes = {
        name: merged(read_recipe(str(own.pop("recipe")), folder), shared) if "recipe" in own else recipe
        for name, own in changes.items()
    }
    keys = {name: _keys_of(find_method(values.get("method"))) for name, values in recipes.items()}
    variants = {}
    for name, values in recipes.items():
        foreign = set().union(*keys.values()) - keys[name]
        for layer in (nested(settings.set), for_trials):
            values = overridden(values, {k: v for k, v in flattened(layer).items() if k not in foreign})
        variants[name] = overridden(values, changes[name])
    return variants


def _keys_of(method: type[Method]) -> set[str]:
    return {key for key, _ in fields_of(method)} | ({"preset"} if method.PRESETS else set())
