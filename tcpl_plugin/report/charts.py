"""The charts of a run's report."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tcpl_plugin.labelers.committee import CRITERIA
from tcpl_plugin.report.lettering import lettered

MOST_NAMED_CLASSES = 40
LONGEST_NAME = 20


def _chart(x_label: str, y_label: str, height: float = 3.6) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _name_classes(axis: Any, names: list[str], rotation: int = 0) -> None:
    if len(names) <= MOST_NAMED_CLASSES:
        numbers = [f"class {number}" for number in range(len(names))]
        labels, lettering = lettered([name[:LONGEST_NAME] for name in names], numbers)
        axis.set_ticks(range(len(names)), labels, fontsize=7, rotation=rotation, **lettering)


def losses(log: list[dict[str, Any]]) -> Figure:
    figure, axes = _chart("step", "weighted loss")
    for name in log[0]["losses"]:
        axes.plot(
            [record["step"] for record in log], [record["losses"][name] for record in log], ".-", ms=2, label=name
        )
    axes.legend(frameon=False, fontsize=8)
    return figure


def acceptance_by_criterion(log: list[dict[str, Any]]) -> Figure:
    figure, axes = _chart("step", "% of the target")
    lines = {f"passed_{criterion}": f"passes '{criterion}'" for criterion in CRITERIA} | {"accepted": "accepted"}
    for key, label in lines.items():
        shares = [100 * record[key] for record in log]
        axes.step([record["step"] for record in log], shares, where="post", label=label, lw=1 + (key == "accepted"))
    axes.set_ylim(0, 102)
    axes.legend(frameon=False, fontsize=8)
    return figure


def acceptance_by_class(answered: np.ndarray, accepted: np.ndarray, names: list[str]) -> Figure:
    figure, axes = _chart("class", "target images")
    axes.bar(range(len(names)), answered, color="#c9ced6", label="answered")
    axes.bar(range(len(names)), accepted, color="C0", label="accepted")
    _name_classes(axes.xaxis, names, rotation=90)
    figure.legend(frameon=False, fontsize=8, ncols=2, loc="outside upper right")
    return figure


def confusion(counts: np.ndarray, names: list[str]) -> Figure:
    figure, axes = _chart("answer", "true class", height=5)
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7)
    _name_classes(axes.xaxis, names, rotation=90)
    _name_classes(axes.yaxis, names)
    return figure


def rejection(curves: dict[str, dict[str, Any]]) -> Figure:
    figure, axes = _chart("% rejected, the least certain first", "accuracy of the rest, %")
    for name, curve in curves.items():
        axes.plot(100 * np.array(curve["rates"]), curve["accuracy"], label=f"{name} (area {curve['area']:.1f})")
    axes.legend(frameon=False, fontsize=8)
    return figure


def domains(source: np.ndarray, target: np.ndarray) -> Figure:
    figure, axes = _chart("", "")
    axes.set_axis_off()
    axes.scatter(source[:, 0], source[:, 1], s=14, alpha=0.6, label="source", linewidths=0)
    axes.scatter(target[:, 0], target[:, 1], s=14, alpha=0.7, label="target", marker="x", linewidths=0.8)
    figure.legend(frameon=False, fontsize=8, ncols=2, loc="outside upper right")
    return figure
