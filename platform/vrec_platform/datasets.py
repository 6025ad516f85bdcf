"""The packaged datasets: for each name, where its files are published and how they are filtered."""

from pathlib import Path

from vrec.errors import SettingError
from vrec_platform.overrides import Values, read_yaml

PACKAGED = Path(__file__).parent / "published"


def dataset_names() -> list[str]:
    return sorted(file.stem for file in PACKAGED.glob("*.yaml"))


def with_dataset(values: Values, name: str) -> Values:
    """`values` with their whole `data` section replaced."""
    if name not in dataset_names():
        raise SettingError(f"dataset cannot be {name!r}. Choose one of: {', '.join(dataset_names())}.")
    return values | read_yaml(PACKAGED / f"{name}.yaml")
