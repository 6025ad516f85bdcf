"""`vrec data inspect`: what a run would read, drop and split. Nothing is stored but downloads."""

from pathlib import Path
from typing import Any

from vrec.data.assembly import assemble, check_first_items
from vrec.data.settings import DataSettings
from vrec.data.sources import locate
from vrec.errors import SettingError
from vrec.settings import Settings, merged
from vrec_platform.datasets import dataset_names, with_dataset
from vrec_platform.downloads import fetch
from vrec_platform.overrides import Overrides, nested
from vrec_platform.parsing import parse_in_parallel
from vrec_platform.validation import validated

_BYTES_WORTH_STARTING_RAY = 50 * 2**20


class _Inspected(Settings):
    data: DataSettings


def inspect_data(path: str | Path, overrides: Overrides = ()) -> dict[str, Any]:
    """The audit of `path`, which is a `data.path` or the name of a packaged dataset."""
    changes = nested(overrides)
    packaged = str(path) in dataset_names() and not Path(path).exists()
    if not packaged and "path" in changes.get("data", ()):
        raise SettingError("data.path is the first argument here. Give it only once.")
    values = with_dataset({}, str(path)) if packaged else {"data": {"path": str(path)}}
    settings = validated(_Inspected, merged(values, changes)).data
    source = locate(settings, fetch)
    check_first_items(source, settings)
    size = sum(table.file.path.stat().st_size for table in source.tables.values())
    parts = parse_in_parallel(source) if size > _BYTES_WORTH_STARTING_RAY else source.read()
    audit = assemble(source, parts, settings).audit
    columns = {
        part: {name: heading for name in table.places if (heading := table.heading(name))}
        for part, table in source.tables.items()
    }
    return nested({name.replace("/", "."): value for name, value in audit.items()}) | {"columns": columns}
