"""The command line. A command imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vrec.errors import VrecError

_RUN = "an id, the start of one, an alias or a unique name"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    from vrec_platform import commands

    # Only the answer reaches standard output, whatever a library prints, and whenever.
    output = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    # `ray job stop` and Slurm end a run like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        answer = getattr(commands, options.command)(options)
    except VrecError as error:
        print(f"vrec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vrec: interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    with suppress(BrokenPipeError), output:
        answer.show(output, as_json=options.json)
    return answer.status


class _Parser(argparse.ArgumentParser):
    """Subcommands take over their parent's class, but not its options."""

    def __init__(self, **options: Any) -> None:
        super().__init__(suggest_on_error=True, **options)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="vrec", description="Research on LLM-based recommendation.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = _command(commands, "run", "train and evaluate a recipe; run again, it resumes or reuses")
    run.add_argument("recipe", help="a YAML file, or a packaged recipe such as quickstart")
    _add_overrides(run)
    _add_reuse_options(run)

    study = _command(commands, "study", "run a grid or a search, and report on it; run again, it goes on")
    study.add_argument("study", help="a YAML file, or a packaged study such as search")
    _add_overrides(study)
    _add_reuse_options(study)

    data = commands.add_parser("data", help="audit a dataset").add_subparsers(
        required=True, metavar="COMMAND"
    )
    inspect = _command(data, "inspect", "show what is read, dropped and split", "data")
    inspect.add_argument("path", help="as data.path, or a packaged dataset such as cds")
    _add_overrides(inspect)

    evaluate = _command(commands, "evaluate", "score a run's weights under another m, beam width or protocol")
    evaluate.add_argument("run", help=_RUN)
    _add_overrides(evaluate)

    compare = _command(commands, "compare", "show paired differences from the first run, with intervals")
    compare.add_argument("runs", nargs="+", metavar="run", help=f"{_RUN}; a study stands for its trials")
    compare.add_argument("--split", choices=("valid", "test"), default="test")
    compare.add_argument(
        "--metric", action="append", default=[], help="such as title_recall_at_5; repeatable"
    )

    _add_registry_commands(commands.add_parser("runs", help="list, show, name and repeat runs"))

    _add_model_commands(commands)

    clean = _command(commands, "clean", "free the stages and checkpoints that no kept run needs")
    clean.add_argument("--dry-run", action="store_true", help="only show what would be freed")
    _command(commands, "doctor", "check versions, devices, the cluster, storage and tracking")

    ui = _command(commands, "ui", "open the runs in MLflow")
    ui.add_argument("--port", type=int, default=5000)
    ui.add_argument("--no-browser", action="store_true", help="only print the address")

    # argparse loses the overrides that follow an option, and hands them back as unknown.
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.overrides = [*getattr(options, "overrides", []), *rest]
    return options


def _add_model_commands(commands: Any) -> None:
    recommend = _command(commands, "recommend", "rank items for one history")
    recommend.add_argument("model", help=f"an export's folder, or a run: {_RUN}")
    recommend.add_argument("--history", nargs="*", required=True, metavar="ID", help="oldest first")
    recommend.add_argument("-k", type=int, default=10, help="how many items")
    recommend.add_argument("--explain", action="store_true", help="show what the verifiers say at each step")
    recommend.add_argument(
        "--exclude-seen",
        action=argparse.BooleanOptionalAction,
        help="leave out the history's items; by default as in the run",
    )
    recommend.add_argument("--candidates", nargs="+", metavar="ID", help="choose only among these")
    recommend.add_argument("--skip-unknown", action="store_true", help="ignore ids outside the catalogue")

    export = _command(commands, "export", "write a run's model as a folder that needs no Ray and no store")
    export.add_argument("run", help=_RUN)
    export.add_argument("folder")
    export.add_argument("--register", metavar="NAME", help="also add it to MLflow's model registry")


def _add_registry_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = _command(commands, "list", "list runs and studies, the latest first", "runs")
    listing.add_argument("--limit", type=int, default=0, help="show only this many")

    _command(commands, "show", "show a run's settings, lineage and results", "runs").add_argument(
        "run", help=_RUN
    )

    best = _command(commands, "best", "show the finished run that is best by a metric", "runs")
    best.add_argument("metric", nargs="?", default="valid/ndcg_at_10")
    best.add_argument("--lowest", action="store_true", help="the lowest value is best")
    for command in (listing, best):
        command.add_argument("--experiment", help="only this experiment's")
        command.add_argument("--study", help="only this study's trials")

    alias = _command(commands, "alias", "point an alias at a run", "runs")
    alias.add_argument("alias")
    alias.add_argument("run", help=_RUN)

    delete = _command(commands, "delete", "delete runs, so that `vrec clean` may free their stages", "runs")
    delete.add_argument("runs", nargs="+", metavar="run", help=f"{_RUN}; a study takes its trials along")

    rerun = _command(commands, "rerun", "run the saved config of a run or a trial again", "runs")
    rerun.add_argument("run", help=_RUN)
    _add_overrides(rerun)
    _add_force(rerun)


def _command(commands: Any, name: str, summary: str, group: str = "") -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
    parser.add_argument("--json", action="store_true", help="write one JSON value to standard output")
    parser.set_defaults(command=f"{group}_{name}" if group else name)
    return parser


def _add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as seed=1")


def _add_reuse_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="show what would be computed, and its memory and disk needs"
    )
    _add_force(parser)


def _add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--force", action="append", default=[], metavar="STAGE", help="compute it even if stored"
    )
