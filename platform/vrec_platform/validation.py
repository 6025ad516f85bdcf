"""Validating settings, with every mistake told in the user's own keys."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vrec.errors import SettingError


def fields_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key of `model`, sections included, with its field."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields_of(field.annotation, f"{prefix}{name}.")


def validated[Model: BaseModel](
    model: type[Model], values: Mapping[str, Any], known: list[str] | None = None
) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        keys = known or [key for key, _ in fields_of(model)]
        raise SettingError("\n".join(_explained(problem, keys) for problem in error.errors())) from None


def _explained(problem: ErrorDetails, known: list[str]) -> str:
    key, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "missing":
        return f"{key} is not set. Add {key}=... to the command, or set it in the file."
    if problem["type"] == "extra_forbidden":
        while isinstance(value, Mapping) and value:  # name the key as the user wrote it
            name, value = next(iter(value.items()))
            key += f".{name}"
        elsewhere = [other for other in known if other.endswith("." + key.rpartition(".")[2])]
        guesses = dict.fromkeys(elsewhere + difflib.get_close_matches(key, known, n=2, cutoff=0.7))
        remedy = (
            f"Did you mean {' or '.join(guesses)}?" if guesses else "Remove it; docs/settings.md lists them."
        )
        return f"{key} is not a setting. {remedy}"
    if problem["type"] == "model_type":
        return f"{key} is a section, so it cannot be {value!r}. Set a key inside it, as in {key}.NAME=VALUE."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(value, Mapping):
        return f"{key}: {reason}." if key else f"{reason}."
    return f"{key} cannot be {value!r}: {reason}."
