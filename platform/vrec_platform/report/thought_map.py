"""The picture of a run's thoughts."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from vrec.tensors import Tensors
from vrec_platform.report.canvas import png


@png
def thought_map(points: Tensors, report: dict[str, float]) -> Figure:
    """From the output and the report of `PortrayThoughts`."""
    figure = Figure(figsize=(9, 4))
    plane, bars = figure.subplots(1, 2, width_ratios=(2.4, 1))
    steps = np.arange(1, points["thoughts"].shape[1] + 1)
    colours = colormaps["Blues"](np.linspace(0.95, 0.4, len(steps))[::-1])
    for step, colour in zip(steps, colours, strict=True):
        plane.scatter(*points["thoughts"][:, step - 1].T, s=10, color=colour, label=f"thought {step}")
    for name, marker, tint in (("guidance", "^", "#009e73"), ("targets", "x", "#d55e00")):
        if name in points:
            plane.scatter(
                *points[name].flatten(0, 1).T, s=12, marker=marker, color=tint, linewidths=0.8, label=name
            )
    plane.set(title="t-SNE of directions, on validation rows", xticks=[], yticks=[])
    plane.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    values = [report[f"homogeneity/step_{step}"] for step in steps]
    bars.bar(steps, values, color=colours)
    bars.set(
        title="Homogeneity",
        xlabel="step",
        ylabel="mean cosine between rows",
        xticks=steps,
        ylim=(min(0, *values), 1),
    )
    return figure
