"""Settings as text: dotted keys, and values that only their setting's type interprets."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vrec.errors import SettingError
from vrec.settings import merged

type Values = dict[str, Any]
type Overrides = Mapping[str, Any] | Iterable[str]
"""`{"model.reasoning_steps": 2}` or `["model.reasoning_steps=2"]`."""


class TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for each setting's type to read. YAML itself misreads 007, no and 1e-3."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in names[:place]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(file: Path) -> Values:
    try:
        with file.open("rb") as stream:
            values = yaml.load(stream, TextLoader)
    except (OSError, yaml.YAMLError) as error:
        raise SettingError(f"{file} cannot be read as YAML: {error}") from None
    if not isinstance(values, dict):
        raise SettingError(f"{file} must hold `key: value` lines, such as `method: vrec`.")
    return values


def pairs(overrides: Overrides) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    return map(parse_override, [overrides] if isinstance(overrides, str) else overrides)


def nested(overrides: Overrides) -> Values:
    """Dotted keys as sections."""
    values: Values = {}
    for key, value in pairs(overrides):
        value = (
            nested(value) if isinstance(value, Mapping) else str(value) if isinstance(value, Path) else value
        )
        for name in reversed(str(key).split(".")):
            value = {name: value}
        values = merged(values, value)
    return values


def flattened(values: Mapping[str, Any], prefix: str = "") -> Values:
    """Sections as dotted keys."""
    flat: Values = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def parse_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise SettingError(f"{argument!r} is not an override. Write key=value, such as seed=1.")
    return key, parse_value(key, text)


def parse_value(key: str, text: str) -> Any:
    """A value is plain text, unless it is `null` or opens like a YAML list, section or quoted string."""
    if _is_plain(text):
        return text
    try:
        return yaml.load(text, TextLoader)
    except yaml.YAMLError:
        raise SettingError(
            f"{key}: {text} is not valid YAML. Close its brackets, or put it in quotes."
        ) from None


def format_value(value: Any) -> str:
    """The inverse of `parse_value`."""
    if not isinstance(value, str):
        return json.dumps(value)
    return (
        value if _is_plain(value) else yaml.safe_dump(value, default_style='"', width=math.inf).rstrip("\n")
    )


def _is_plain(text: str) -> bool:
    return text != "null" and not text.startswith(("[", "{", '"', "'"))
