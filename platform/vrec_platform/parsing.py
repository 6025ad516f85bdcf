"""Reading a source's files with Ray Data: one task cuts each file into blocks, and several parse them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl
import pyarrow as pa

from vrec.data.formats import Block, packed
from vrec.data.sources import Parts, Source
from vrec.data.tables import BLOCK_BYTES, Table

_MOST_WORKERS = 16


def parse_in_parallel(source: Source, *, workers: int | None = None, block_bytes: int = BLOCK_BYTES) -> Parts:
    """As `source.read()`, whatever the number of `workers` and the size of a block."""
    if not source.tables:
        return source.read()
    from vrec_platform import cluster  # workers import this module, and should not wait for torch
    from vrec_platform.mapping import ray_data

    workers = workers or min(os.process_cpu_count() or 1, _MOST_WORKERS)
    parsed = defaultdict(list)
    with ray_data("Use smaller files or a larger machine.") as data:
        # Only the driver's machine is sure to see the files, and it may offer no CPUs to tasks.
        here = {"batch_size": 1, "batch_format": "pyarrow", "num_cpus": 0, **cluster.on_this_node()}
        parts = data.from_blocks([pa.table({"part": [part]}) for part in source.tables])
        # Cutting outruns parsing, and would otherwise fill the object store with the file.
        parts.context.target_max_block_size = block_bytes
        parts.context.execution_options.resource_limits = data.ExecutionResources.for_limits(
            object_store_memory=4 * workers * BLOCK_BYTES
        )
        # Unlike options keep Ray from fusing the two steps into one task.
        cut = parts.map_batches(
            partial(_cut, source.tables, block_bytes),
            compute=data.TaskPoolStrategy(size=1),
            max_retries=1,
            **here,
        )
        done = cut.map_batches(
            partial(_parse, source.tables), compute=data.TaskPoolStrategy(size=workers), max_retries=2, **here
        )
        for batch in done.iter_batches(batch_size=None, batch_format="pyarrow"):
            for row in batch.to_pylist():
                parsed[row["part"]].append(pl.read_ipc(row["data"]))
    return {part: table.joined(parsed.pop(part, [])) for part, table in source.tables.items()}


def _cut(tables: Mapping[str, Table], size: int, batch: Any) -> Iterator[pa.Table]:
    part = batch["part"][0].as_py()
    for block in tables[part].blocks(size):
        yield pa.table({"part": [part], "line": [block.line], "data": [block.data]})


def _parse(tables: Mapping[str, Table], batch: Any) -> pa.Table:
    """Parts have different columns, so each block travels as one Arrow file."""
    (row,) = batch.to_pylist()
    table = tables[row["part"]].parse(Block(row["line"], row["data"]))
    return pa.table({"part": [row["part"]], "data": [packed(table)]})
