"""Writes docs/settings.md from the settings classes. A test fails while that page is out of date."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from vrec.methods import find_method, method_names
from vrec.methods.common.backbones import BackboneMethod
from vrec_platform.config import RunSettings
from vrec_platform.overrides import flattened, format_value
from vrec_platform.study.settings import StudySettings

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Settings

Set any key in a recipe, or as `key=value` after the command. [Runs](runs.md) explains recipes.
Of two defaults, the first is for a `scratch` backbone and the second for a pretrained one.
`python docs/settings.py` writes this page from the source.
"""
SHARED_FIRST = ["sasrec", "vrec", "tiger"]
Rows = dict[str, tuple[str, str]]  # by key, the default and the meaning


def meanings(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, list[object]]]:
    """Each key, its meaning, and its default if it has one. A field that is redeclared keeps its meaning."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from meanings(field.annotation, f"{prefix}{name}.")
            continue
        declared = [getattr(parent, "model_fields", {}).get(name) for parent in model.__mro__[:-2]]
        meaning = next(each.description for each in declared if each and each.description)
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        meaning += f" One of {', '.join(map(code, choices))}." if choices else ""
        yield prefix + name, meaning, [] if field.is_required() else [field.default]


def rows_of(model: type[BaseModel], *defaults: BaseModel) -> Rows:
    values = [flattened(default.model_dump(mode="json")) for default in defaults]
    return {
        key: (" / ".join(dict.fromkeys(map(code, [value[key] for value in values] or default))), meaning)
        for key, meaning, default in meanings(model)
    }


def table(rows: Rows) -> str:
    lines, described = ["| Key | Default | Meaning |", "|---|---|---|"], {}
    for key, (default, meaning) in rows.items():
        first = described.setdefault(meaning, key)
        lines.append(f"| `{key}` | {default} | {meaning if first == key else f'As `{first}`.'} |")
    return "\n".join(lines)


def code(value: object) -> str:
    value = value.model_dump() if isinstance(value, BaseModel) else value
    text = json.dumps(value) if isinstance(value, str) and not value.isidentifier() else format_value(value)
    return f"`{text if len(text) < 50 else text[:30] + '…'}`"


def method_rows(name: str) -> Rows:
    method = find_method(name)
    if not issubclass(method, BackboneMethod):
        return rows_of(method, method())
    rows = rows_of(method, method(), method(model={"backbone": "NAME"}))
    return rows | {"model.backbone": (code("scratch"), rows["model.backbone"][1])}


def section(rows: Rows, name: str) -> Rows:
    return {key: row for key, row in rows.items() if key.partition(".")[0] == name}


def method_page(rows: Rows, earlier: dict[str, Rows]) -> str:
    """A section that an earlier method has too is named, and only its other defaults are listed."""
    own, notes = {}, []
    for name in dict.fromkeys(key.partition(".")[0] for key in rows):
        part = section(rows, name)
        twins = [other for other, theirs in earlier.items() if section(theirs, name).keys() == part.keys()]
        if name == "sasrec":
            notes.append("`sasrec.*` are the keys of `method: sasrec`.")
        elif twins:
            twin = max(twins, key=lambda other: len(part.items() & earlier[other].items()))
            notes.append(f"`{name}.*` are as for `{twin}`.")
            own |= {key: row for key, row in part.items() if row[0] != earlier[twin][key][0]}
        else:
            own |= part
    return "\n\n".join(filter(None, [" ".join(notes), own and table(own)]))


def page() -> str:
    parts, earlier = [OPENING, "## Every run\n", table(rows_of(RunSettings))], {}
    for name in dict.fromkeys(SHARED_FIRST + method_names()):
        if rows := method_rows(name):
            parts += [f"\n## `method: {name}`\n", method_page(rows, earlier)]
            earlier[name] = rows
    return "\n".join([*parts, "\n## Study files\n", table(rows_of(StudySettings)), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
