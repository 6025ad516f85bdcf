"""Each command's time through the command line and through Python, for a run that is finished already.

    VREC_STORAGE=... python experiments/benchmarks/commands.py RUN

It prints one JSON object of seconds. The Python times are of a second call, so they leave imports out.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import meters
import polars as pl
import torch

import vrec_platform as api
from vrec_platform.store import Store


def seconds(work: Callable[[], object]) -> float:
    return round(meters.seconds(work, torch.device("cpu")), 3)


def main(reference: str) -> None:
    run = api.Registry().get(reference)
    histories = pl.read_parquet(Store().blob(run.stages["evaluate_valid"].files["predictions"]))["history"]
    history, model = histories[0].to_list(), api.load(run.id)
    with tempfile.TemporaryDirectory() as folder:
        exports = (f"{folder}/{number}" for number in itertools.count())
        commands: dict[str, tuple[list[str], Callable[[], object] | None]] = {
            "help": (["--help"], None),
            "runs list": (["runs", "list"], lambda: api.Registry().runs()),
            "runs show": (["runs", "show", run.id], lambda: api.Registry().get(run.id)),
            "evaluate, all stored": (["evaluate", run.id], partial(api.evaluate, run.id, quiet=True)),
            "export": (["export", run.id, next(exports)], lambda: api.export(run.id, next(exports))),
            "recommend": (
                ["recommend", f"{folder}/0", "--history", *history],
                partial(model.recommend, [history]),
            ),
            "clean": (["clean", "--dry-run"], partial(api.clean, dry_run=True)),
        }
        other = api.evaluate(run.id, quiet=True).run_id
        commands["compare"] = (["compare", run.id, other], partial(api.compare, run.id, other))
        figures: dict[str, object] = {}
        for name, (arguments, function) in commands.items():
            command = [sys.executable, "-m", "vrec_platform", *arguments]
            figures[name] = {
                "command_line": seconds(partial(subprocess.run, command, check=True, capture_output=True)),
                "python": function and [seconds(function), seconds(function)][1],
            }
    figures[f"recommend for {len(histories)} histories"] = seconds(
        partial(model.recommend, histories.to_list())
    )
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main(sys.argv[1])
