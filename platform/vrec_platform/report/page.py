"""Assembling a study's report."""

import base64
import shutil
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from vrec.errors import SettingError
from vrec_platform.comparison import Estimate, compare_groups
from vrec_platform.overrides import format_value
from vrec_platform.registry import Registry, Run
from vrec_platform.report import plots
from vrec_platform.report.sheets import Cell, Sheet, comparison_sheets
from vrec_platform.store import Store
from vrec_platform.study.design import Design, Trial
from vrec_platform.study.ledger import Entry, final_score

_MOST_LINES = 60


def write_report(
    folder: Path, design: Design, entries: list[Entry], best: list[Entry], registry: Registry
) -> Path:
    """Write the page, and beside it each table as CSV and LaTeX and each plot as PNG. Returns the page."""
    settings = design.settings
    finished = [entry for entry in entries if entry.run.status == "finished"]
    # Where test is for the chosen alone, an earlier choice's score stays out of the report.
    chosen = best if settings.search else finished
    tested = [entry for entry in chosen if entry.is_complete(test=True)]
    cutoff = settings.metric.rpartition("_")[2]
    metrics = [f"{unit}{name}_at_{cutoff}" for unit in ("", "title_") for name in ("recall", "ndcg")]

    sheets, notes, pictures = [], [], {}
    estimates: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for split, scored in (("test", tested), ("valid", finished)):
        groups = _by_configuration(scored)
        try:
            comparisons = [compare_groups(groups, split, metrics)] if groups else []
        except SettingError as reason:  # the study varies the data or the protocol
            notes.append(f"No paired differences on {split}. {reason}")
            apart = [compare_groups({name: runs}, split, metrics) for name, runs in groups.items()]
            comparisons = [replace(apart[0], groups=[one.groups[0] for one in apart])]
        for comparison in comparisons:
            sheets += comparison_sheets(comparison)
            for group in comparison.groups:
                estimates[group.name] |= {f"{split}/{name}": value for name, value in group.estimates.items()}

    if settings.show:
        rows: list[list[Cell]] = []
        for name, runs in _by_configuration(finished).items():
            figures = {metric: _over_seeds(runs, metric) for metric in settings.show}
            estimates[name] |= {metric: figure for metric, figure in figures.items() if figure}
            rows.append(
                [
                    name,
                    *(
                        figure.value if figure and figure.spread is None else figure
                        for figure in figures.values()
                    ),
                ]
            )
        note = "Mean ± standard deviation over seeds, with the 95% t-interval of that mean."
        sheets.append(Sheet("other_figures", "Other figures", ["Configuration", *settings.show], rows, note))

    scores = {entry.run.id: final_score(entry, settings.metric, registry) for entry in entries}
    sheets.append(_trial_sheet(entries, scores, settings.metric))
    results = [
        (trial, estimates[name]) for name, trial in {e.trial.configuration: e.trial for e in finished}.items()
    ]
    split = "test" if len(tested) == len(finished) and not settings.search else "valid"
    shown = [f"{split}/{metric}" for metric in metrics[:2]]
    shown += [metric for metric in settings.show if any(metric in figures for _, figures in results)]
    if settings.search:
        course = [
            (e.trial, "pruned" if e.run.status == "pruned" else "finished", score)
            for e in entries
            if e.trial.seed == design.seeds[0] and (score := scores[e.run.id]) is not None
        ]
        logarithmic = {key: dimension.log for key, dimension in settings.search.items()}
        pictures["search"] = plots.search_course(course, logarithmic, settings.metric)
    varied = [key for key, values in settings.grid.items() if len(values) > 1]
    pictures |= {f"along_{key}": plots.along(key, results, shown) for key in varied}
    if not varied:
        pictures["configurations"] = plots.side_by_side(results[:_MOST_LINES], shown)
    if "thoughts" in best[0].run.stages:
        pictures["thoughts_of_the_best"] = Store().blob(best[0].run.stages["thoughts"].files["map"])

    labels = [label for label in best[0].run.labels if all(label in entry.run.labels for entry in finished)]
    return _write(folder, sheets, pictures, settings=settings, labels=labels, notes=notes, best=best[0])


def _write(folder: Path, sheets: list[Sheet], pictures: dict[str, bytes], **context: object) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for sheet in sheets:
        (folder / f"{sheet.name}.csv").write_text(sheet.csv(), "utf-8-sig", newline="")
        (folder / f"{sheet.name}.tex").write_text(sheet.latex(), "utf-8")
    for name, picture in pictures.items():
        (folder / f"{name}.png").write_bytes(picture)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    inline = {name: base64.b64encode(picture).decode() for name, picture in pictures.items()}
    page = folder / "report.html"
    page.write_text(
        templates.get_template("page.html").render(sheets=sheets, pictures=inline, **context), "utf-8"
    )
    return page


def _by_configuration(entries: Sequence[Entry]) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.trial.configuration].append(entry.run)
    return groups


def _over_seeds(runs: list[Run], metric: str) -> Estimate | None:
    from scipy.stats import t

    values = [run.metrics[metric] for run in runs if metric in run.metrics]
    if len(values) < 2:
        return Estimate(values[0], values[0], values[0]) if values else None
    mean, spread = statistics.fmean(values), statistics.stdev(values)
    margin = float(t.ppf(0.975, len(values) - 1)) * spread / len(values) ** 0.5
    return Estimate(mean, mean - margin, mean + margin, spread)


def _trial_sheet(entries: list[Entry], scores: dict[str, float | None], metric: str) -> Sheet:
    keys = list(dict.fromkeys(key for entry in entries for key in entry.trial.params))
    rows: list[list[Cell]] = [
        [
            entry.trial.variant if entry.trial.number is None else entry.trial.number,
            *(_param_cell(entry.trial, key) for key in keys),
            entry.trial.seed,
            entry.run.status,
            scores[entry.run.id],
            entry.run.id[:8],
            entry.run.error if entry.run.status == "failed" else None,
        ]
        for entry in entries
    ]
    header = ["Trial", *keys, "Seed", "Status", metric, "Run", "Reason"]
    return Sheet("trials", "Trials", header, rows, "A pruned trial shows its last score.")


def _param_cell(trial: Trial, key: str) -> Cell:
    value = trial.params.get(key)
    return value if key not in trial.params or isinstance(value, int | float) else format_value(value)
