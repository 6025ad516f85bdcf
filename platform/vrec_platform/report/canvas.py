"""Matplotlib as every plot here uses it: no window, no global state, and text that stays text."""

import io
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "axes.prop_cycle": cycler(
        color=["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
    ),
}


def png[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    @wraps(draw)
    def rendered(*arguments: Arguments.args, **options: Arguments.kwargs) -> bytes:
        picture = io.BytesIO()
        with matplotlib.rc_context(_STYLE):
            draw(*arguments, **options).savefig(picture, format="png", dpi=130, metadata={"Software": None})
        return picture.getvalue()

    return rendered
