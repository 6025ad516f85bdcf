"""The plots of a study."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from vrec_platform.comparison import Estimate
from vrec_platform.overrides import format_value
from vrec_platform.report.canvas import png
from vrec_platform.study.design import Trial

type Results = Sequence[tuple[Trial, Mapping[str, Estimate]]]
"""Each configuration, with its estimates by metric."""

_MARKERS = "osD^vPX"
_STATUS_STYLES = {"finished": {"color": "#0072b2"}, "pruned": {"color": "#d55e00", "marker": "x"}}


@png
def side_by_side(results: Results, metrics: Sequence[str]) -> Figure:
    """One line for each configuration."""
    figure = Figure(figsize=(2.5 + 3 * len(metrics), 1.1 + 0.33 * len(results)))
    for axes, metric in zip(
        figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0], metrics, strict=True
    ):
        for place, (_, estimates) in enumerate(results):
            if estimate := estimates.get(metric):
                axes.errorbar(estimate.value, place, xerr=_reach([estimate]), fmt="o", color="C0", capsize=3)
        axes.set(xlabel=metric, ylim=(len(results) - 0.5, -0.5))
        axes.set_yticks(range(len(results)), [_short(trial.configuration) for trial, _ in results])
    return figure


@png
def along(key: str, results: Results, metrics: Sequence[str]) -> Figure:
    """Each metric against one key of the grid, with a line for each value of all else."""
    values = list({format_value(trial.params[key]): trial.params[key] for trial, _ in results}.values())
    lines = defaultdict(list)
    for trial, estimates in results:
        rest = {other: value for other, value in trial.params.items() if other != key}
        lines[Trial(variant=trial.variant, params=rest).configuration].append((trial.params[key], estimates))

    figure = Figure(figsize=(3.4 * len(metrics) + 2 * (len(lines) > 1), 3.2))
    handles = {}
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        for number, (name, points) in enumerate(lines.items()):
            known = [
                (values.index(value), estimates[metric]) for value, estimates in points if metric in estimates
            ]
            if known:
                places, line = zip(*known, strict=True)
                dodge = (
                    0.3 * (number - (len(lines) - 1) / 2) / len(lines)
                )  # so that intervals do not hide each other
                style = {
                    "color": f"C{number}",
                    "marker": _MARKERS[number // 2 % len(_MARKERS)],
                    "markersize": 4,
                }
                handles[name] = axes.errorbar(
                    np.add(places, dodge),
                    [e.value for e in line],
                    _reach(line),
                    elinewidth=0.7,
                    capsize=2,
                    **style,
                )
        axes.set(xlabel=key, ylabel=metric)
        axes.set_xticks(range(len(values)), [_short(format_value(value), 16) for value in values])
    if len(lines) > 1:
        figure.legend(handles.values(), map(_short, handles), loc="outside right center")
    return figure


@png
def search_course(
    scored: Sequence[tuple[Trial, str, float]], logarithmic: Mapping[str, bool], metric: str
) -> Figure:
    """The score of each (trial, status, score) in turn, and against each searched key."""
    keys = [key for key in logarithmic if any(key in trial.params for trial, _, _ in scored)]
    rows = -(-(1 + len(keys)) // 4)
    figure = Figure(figsize=(11, 0.4 + 2.4 * rows))
    first, *others = figure.subplots(rows, 4, sharey=True, squeeze=False).flat
    for status, style in _STATUS_STYLES.items():
        points = [(trial.number, score) for trial, state, score in scored if state == status]
        if points:
            first.scatter(*zip(*points, strict=True), s=22, label=status, **style)
    finished = [(trial.number, score) for trial, state, score in scored if state == "finished"]
    numbers, scores = zip(*finished, strict=True)
    first.step(
        numbers, np.maximum.accumulate(scores), where="post", color="grey", linewidth=0.8, label="best so far"
    )
    first.set(xlabel="trial", ylabel=metric)
    first.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=3)
    for axes, key in zip(others, keys, strict=False):
        for trial, status, score in scored:
            if key in trial.params:
                axes.scatter(_position(trial.params[key]), score, s=22, **_STATUS_STYLES[status])
        axes.set(xlabel=key, **({"xscale": "log"} if logarithmic[key] else {}))
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        if all(type(trial.params.get(key, 0)) is int for trial, _, _ in scored) and not logarithmic[key]:
            axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, min_n_ticks=1))
        elif logarithmic[key]:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
    for axes in others[len(keys) :]:
        axes.remove()
    return figure


def _position(value: Any) -> Any:
    return value if type(value) in (int, float) else _short(format_value(value), 16)


def _reach(estimates: Sequence[Estimate]) -> np.ndarray:
    return np.array([[e.value - e.low, e.high - e.value] for e in estimates]).T.clip(min=0)


def _short(text: str, width: int = 44) -> str:
    return fill(text, width, max_lines=2, placeholder="…")
