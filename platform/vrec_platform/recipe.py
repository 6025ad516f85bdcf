"""Reading recipes, with their parents and presets."""

from pathlib import Path

from vrec.errors import SettingError
from vrec.methods import find_method
from vrec.settings import merged
from vrec_platform.datasets import with_dataset
from vrec_platform.overrides import Overrides, Values, nested, read_yaml

PACKAGED = Path(__file__).parent / "recipes"


def find_file(name: str | Path, packaged: Path, folder: Path = Path()) -> Path:
    """The file `name`, relative to `folder`, or else the one of that name in `packaged`."""
    for file in (folder / Path(name).expanduser(), packaged / f"{name}.yaml"):
        if file.is_file():
            return file.resolve()
    names = sorted(str(file.relative_to(packaged).with_suffix("")) for file in packaged.rglob("*.yaml"))
    raise SettingError(
        f"{name} is not a file. Give a path, or one of these {packaged.name}: {', '.join(names)}."
    )


def read_recipe(name: str | Path, folder: Path = Path(), _extended_by: tuple[Path, ...] = ()) -> Values:
    """A recipe's values, on top of those of the recipe that it `extends`."""
    file = find_file(name, PACKAGED, folder)
    if file in _extended_by:
        raise SettingError(f"extends: {file} extends itself. Remove one link of the circle.")
    values = read_yaml(file)
    parent = values.pop("extends", None)
    base = {} if parent is None else read_recipe(str(parent), file.parent, (*_extended_by, file))
    return overridden(base, values)


def overridden(base: Values, overrides: Overrides) -> Values:
    """`base`, then the `dataset` and the `preset` that `overrides` name, then their other values."""
    changes = nested(overrides)
    if (dataset := changes.pop("dataset", None)) is not None:
        base = with_dataset(base, str(dataset))
    name = changes.pop("preset", None)
    if name is not None:
        presets = find_method(changes.get("method", base.get("method"))).PRESETS
        if str(name) not in presets:
            raise SettingError(f"preset cannot be {name!r}. This method has: {', '.join(presets) or 'none'}.")
        base = merged(base, presets[name])
    return merged(base, changes)
