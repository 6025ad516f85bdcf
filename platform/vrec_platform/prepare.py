"""The first stage: the user's files become a catalogue, three splits and an audit."""

from functools import cache

from vrec.data.assembly import assemble
from vrec.data.settings import DataSettings
from vrec.data.sources import Source
from vrec.errors import DataError
from vrec_platform.fingerprint import digest, file_digest
from vrec_platform.parsing import parse_in_parallel
from vrec_platform.records import Product
from vrec_platform.store import Store

PREPARE = "prepare"
_MIN_PARALLEL_BYTES = 50 * 2**20  # Ray Data takes longer to start than a smaller source takes to parse.


def file_digests(source: Source) -> dict[str, str]:
    """Of each table's contents, and of how it is read, which its name can decide."""
    contents = cache(file_digest)  # a zip holds several
    return {
        part: digest(
            [contents(table.file.path), table.file.member, type(table.format).__name__, table.places]
        )
        for part, table in source.tables.items()
    }


def prepare(source: Source, settings: DataSettings, digests: dict[str, str], store: Store) -> Product:
    byte_count = sum(table.file.path.stat().st_size for table in source.tables.values())
    parts = parse_in_parallel(source) if byte_count > _MIN_PARALLEL_BYTES else source.read()
    dataset = assemble(source, parts, settings)
    for split in dataset.splits:
        dataset.require_rows(split)
    if file_digests(source) != digests:
        raise DataError(f"data.path: {settings.path} changed while it was being read. Run again.")
    tables = {"items": dataset.items, **dataset.splits}
    return Product(
        files={name: store.put_table(table) for name, table in tables.items()}, report=dataset.audit
    )
