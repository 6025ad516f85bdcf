"""Results as tables for the terminal. Cells are text, never markup."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from vrec.methods.interface import Check
    from vrec_platform.registry import Run
    from vrec_platform.report.sheets import Sheet

_PROBES = {
    "popularity": "Popularity alone",
    "shuffled_histories": "Histories shuffled",
    "zeroed_thoughts": "Thoughts zeroed",
    "mean_thoughts": "Thoughts set to their mean",
    "shuffled_thoughts": "Thoughts shuffled",
}


_TARGETS = {
    "tied": "Targets tied in time with their history",
    "tied_in_id_order": "  of those, in id order",
    "sharing_a_title": "Targets that share a title",
    "unseen_in_training": "Targets unseen in training",
    "in_their_history": "Targets already in their history",
}

_RESOURCE_TITLES = {
    "gpu_memory": "GPU memory, each GPU",
    "host_memory": "Host memory, all nodes",
    "store_disk": "Disk, the store",
    "temporary_disk": "Disk, TMPDIR of each node",
}


def line(text: str, style: str = "") -> Text:
    """Never wrapped, so that a path in it can be copied."""
    return Text(text, style, no_wrap=True, overflow="ignore")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        result.add_column(Text(name), overflow="fold")
    for row in rows:
        result.add_row(
            *(
                Text(f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell))
                for cell in row
            )
        )
    return result


def render_resources(resources: dict[str, dict[str, Any]], title: str = "Resource") -> RenderableType:
    """Return a dry run's estimate as a table, with a warning for each resource that may not suffice."""
    rows, warnings = [], []
    for name, amounts in resources.items():
        if expected_bytes := amounts["expected_bytes"]:
            cells = ["unknown" if count is None else f"{count / 2**30:,.1f}" for count in amounts.values()]
            rows.append([_RESOURCE_TITLES[name], *cells])
            if amounts["available_bytes"] is not None and expected_bytes > amounts["available_bytes"]:
                warnings.append(line(f"{_RESOURCE_TITLES[name]}: the run may not fit.", "yellow"))
    note = Text("Counts language-model backbones and processes, but neither data nor other models.", "dim")
    return Group(table([title, "Expected, GiB", "Minimum, GiB", "Available, GiB"], rows), *warnings, note)


def sheet(source: Sheet) -> RenderableType:
    return Group(
        line(source.title, "bold"), table(source.header, source.texts()), Text(f"{source.note}\n", "dim")
    )


def listing(runs: Sequence[Run]) -> RenderableType:
    metrics = ("valid/ndcg_at_10", "test/recall_at_10", "test/ndcg_at_10")
    rows = [
        [
            run.id[:8],
            " ".join(
                [run.name, *(["(study)"] if run.is_study else []), *(f"@{alias}" for alias in run.aliases)]
            ),
            run.experiment,
            run.status,
            f"{run.started.astimezone():%Y-%m-%d %H:%M}",
            *map(run.metrics.get, metrics),
        ]
        for run in runs
    ]
    return (
        table(["Run", "Name", "Experiment", "Status", "Started", *metrics], rows) if rows else "No runs yet."
    )


def details(run: Run) -> RenderableType:
    """Its settings, its lineage from the data files to the predictions, and its results."""
    makers = {blob: name for name, link in run.stages.items() for blob in link.files.values()}
    stages = [
        [
            name,
            link.key[:8],
            "reused" if link.reused else f"{link.seconds:.0f} s",
            ", ".join(role if blob in makers else f"{role} {blob[:8]}" for role, blob in link.inputs.items()),
        ]
        for name, link in run.stages.items()
    ]
    parts: list[RenderableType] = [
        table(["Setting", "Value"], sorted(run.params.items())),
        table(["Stage", "Key", "Time", "Inputs"], stages),
    ]
    parts += [results(run)] if run.params else []
    return Group(*parts, *([Text(run.error, "red")] if run.error else []))


def results(run: Run) -> RenderableType:
    """The metrics of each scored split, then the diagnostics."""
    figures, cutoffs = run.metrics, sorted(set(map(int, run.config["evaluation"]["cutoffs"])))
    splits = [split for split in ("valid", "test") if f"{split}/recall_at_{cutoffs[0]}" in figures]
    names = {f"{metric.lower()}_at_{k}": f"{metric}@{k}" for k in cutoffs for metric in ("Recall", "NDCG")}
    rows = [
        [f"{split}, by {unit}", *(figures[f"{split}/{prefix}{name}"] for name in names)]
        for split in splits
        for unit, prefix in (("item", ""), ("title", "title_"))
    ]
    parts: list[RenderableType] = [
        Text(f"\n{run.name} ({run.id})", style="bold"),
        Text("; ".join(run.labels)),
    ]
    parts += [table(["", *names.values()], rows)] if rows else []
    if splits:
        parts.append(_slices(figures, splits[-1], cutoffs[-1]))
    for split in splits:
        for name in [
            name for name in names if name.startswith("recall") and f"{split}/popularity/{name}" in figures
        ]:
            probes = [(title, f"{split}/{probe}/{name}") for probe, title in _PROBES.items()]
            lines = [
                [title, figures[key], _change(figures, f"{key}_change")]
                for title, key in probes
                if key in figures
            ]
            parts.append(table([f"{split}, by item", names[name], "Change [95% interval]"], lines))
    steps = [name for name in figures if name.startswith("thoughts/homogeneity/step_")]
    if steps:
        values = (figures[f"thoughts/homogeneity/step_{step + 1}"] for step in range(len(steps)))
        parts.append(
            Text(f"Homogeneity of thoughts by step: {', '.join(f'{value:.3f}' for value in values)}")
        )
    return Group(*parts)


def _slices(figures: dict[str, float], split: str, k: int) -> RenderableType:
    names = [
        name.split("/")[2]
        for name in figures
        if name.startswith(f"{split}/slice/") and name.endswith("/rows")
    ]
    places = {"all": split} | {name.replace("_", " "): f"{split}/slice/{name}" for name in sorted(names)}
    rows = [
        [
            name,
            f"{figures[f'{place}/rows']:,.0f}",
            *(figures[f"{place}/{m}_at_{k}"] for m in ("recall", "ndcg", "mrr")),
        ]
        for name, place in places.items()
    ]
    coverage = Text(f"The top {k} cover {figures[f'{split}/coverage_at_{k}']:.1%} of the catalogue.")
    return Group(table([f"{split}, by item", "Rows", f"Recall@{k}", f"NDCG@{k}", f"MRR@{k}"], rows), coverage)


def audit(figures: dict[str, Any]) -> RenderableType:
    """The result of `inspect_data`."""
    kept = {"events": figures.get("events", {}).get("kept"), "item_table": figures["items"]}
    flow: list[list[object]] = []
    for part, name in (("events", "Events"), ("item_table", "Items")):
        if counts := figures.get(part):
            steps = {"read": counts["read"]}
            steps |= {f"dropped: {why.replace('_', ' ')}": n for why, n in counts.get("dropped", {}).items()}
            steps |= {"kept": kept[part]}
            flow += [[name, step, _share(count, counts["read"])] for step, count in steps.items()]
    totals = {name: figures.get(name) for name in ("users", "distinct_titles", "categories")}
    totals["repeated_events"] = figures.get("events", {}).get("repeated")
    flow += [
        [name.replace("_", " ").capitalize(), "", f"{n:,}"] for name, n in totals.items() if n is not None
    ]
    flow += [["Titles", name, _share(n, figures["items"])] for name, n in figures["titles"].items()]

    available, targets = figures["rows_available"], figures["targets"]
    rows: list[list[object]] = [["Rows", *(f"{count:,}" for count in available.values())]]
    if figures["rows"] != available:
        rows.append(["Sampled", *(f"{count:,}" for count in figures["rows"].values())])
    for key, name in _TARGETS.items():
        if any(key in counts for counts in targets.values()):
            whole = {
                s: targets[s].get("tied") if key == "tied_in_id_order" else available[s] for s in targets
            }
            rows.append(
                [name, *(_share(targets[s][key], whole[s]) if key in targets[s] else "" for s in targets)]
            )
    notes = [
        Text(f"Columns of {part}: {', '.join(found.values())}") for part, found in figures["columns"].items()
    ]
    if first := figures.get("events", {}).get("first_day"):
        notes.append(Text(f"The first event kept is from {date.fromisoformat(str(first))}."))
    return Group(*notes, table(["", "", "Count"], flow), table(["", *available], rows))


def _share(count: int, whole: int) -> str:
    return f"{count:,} ({count / max(1, whole):.1%})"


def explanation(steps: Sequence[Sequence[Check]]) -> RenderableType:
    rows = [
        [number, check.aspect, "; ".join(check.group), check.probability, check.confidence, check.weight]
        for number, step in enumerate(steps, start=1)
        for check in step
    ]
    header = ["Step", "Verifier", "Predicted group", "Probability", "Confidence", "Router weight"]
    return table(header, rows) if rows else "Nothing to explain: that takes verifiers and a history."


def _change(figures: dict[str, float], name: str) -> str:
    return f"{figures[name]:+.4f} [{figures[name + '_low']:+.4f}, {figures[name + '_high']:+.4f}]"
