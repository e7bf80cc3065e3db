"""The charts of a run's report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def losses(log: list[dict[str, Any]]) -> Figure:
    figure, axes = _chart("step", "weighted loss")
    for name in log[0]["losses"]:
        axes.plot(
            [record["step"] for record in log], [record["losses"][name] for record in log], ".-", ms=2, label=name
        )
    axes.legend(frameon=False, fontsize=8)
    return figure


def rejection(curve: dict[str, Any]) -> Figure:
    figure, axes = _chart("% rejected, the least confident first", "accuracy of the rest, %")
    axes.plot(100 * np.array(curve["rates"]), curve["accuracy"])
    return figure
