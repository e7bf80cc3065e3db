"""A head's evidence beside its matches, as a figure of a page's width."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from tcpl_plugin.report.explanation import Panel, Plate
from tcpl_plugin.report.figure import BOX_COLOUR, lettered

# In inches.
WIDTH = 7.0
NAMES, HEADER = 0.36, 0.22
CAPTION, SECOND_LINE = 0.17, 0.11
GAP, GROUP_GAP = 0.03, 0.12

LETTERS_AN_INCH = 15
OTHER_CLASS_COLOUR = "#b3261e"


@dataclass(frozen=True)
class _Layout:
    """Inches from the left and from the top."""

    side: float
    lefts: list[list[float]]
    """For each group of columns."""
    tops: list[list[float]]
    """For each class's rows."""
    height: float

    @classmethod
    def of(cls, plate: Plate) -> "_Layout":
        widths = [width for _, width in plate.groups]
        side = (WIDTH - NAMES - GROUP_GAP * (len(widths) - 1)) / sum(widths) - GAP
        heights = [len(rows) for rows in plate.rows.values()]
        panels = [panel for rows in plate.rows.values() for row in rows for group in row for panel in group]
        row_height = side + CAPTION + SECOND_LINE * any(panel.other_class for panel in panels)
        tops = _starts(heights, HEADER, row_height)
        return cls(side, _starts(widths, NAMES, side + GAP), tops, tops[-1][-1] + row_height)


def _starts(counts: list[int], start: float, step: float) -> list[list[float]]:
    groups = []
    for count in counts:
        groups.append([start + step * number for number in range(count)])
        start += step * count + (GROUP_GAP if max(counts) > 1 else 0)
    return groups


def draw_plate(plate: Plate) -> Figure:
    layout = _Layout.of(plate)
    side, height = layout.side, layout.height
    figure = Figure(figsize=(WIDTH, height), dpi=300)

    def write(text: str, left: float, top: float, rotation: int = 0) -> None:
        (text,), lettering = lettered([text])
        figure.text(
            left / WIDTH, 1 - top / height, text, size=8, ha="center", va="center", rotation=rotation, **lettering
        )

    for (title, _), lefts in zip(plate.groups, layout.lefts, strict=True):
        write(title, (lefts[0] + lefts[-1] + side) / 2, HEADER / 2)
    for (name, rows), tops in zip(plate.rows.items(), layout.tops, strict=True):
        length = tops[-1] + side - tops[0]
        write(_fitted(name, length, lines=2), NAMES / 2, tops[0] + length / 2, rotation=90)
        for row, top in zip(rows, tops, strict=True):
            for panels, lefts in zip(row, layout.lefts, strict=True):
                if not panels:
                    write("none", (lefts[0] + lefts[-1] + side) / 2, top + side / 2)
                for panel, left in zip(panels, lefts, strict=False):
                    place = left / WIDTH, 1 - (top + side) / height, side / WIDTH, side / height
                    _show(figure.add_axes(place), panel, side)
    return figure


def save_plate(figure: Figure, file: Path) -> None:
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse Matplotlib's default, Type 3
        figure.savefig(file, dpi=300)


def _fitted(text: str, inches: float, lines: int) -> str:
    """Broken at spaces, hyphens and underscores if it can be, and cut short where it is too long."""
    letters = round(LETTERS_AN_INCH * inches)
    breakable = " ".join(text.split()).replace("_", "_\t")
    wrapped = textwrap.wrap(breakable, letters, expand_tabs=False, replace_whitespace=False)
    if len(wrapped) > lines:
        rest = " ".join(wrapped[lines - 1 :]).replace("\t", "").replace("_ ", "_")
        wrapped = [*wrapped[: lines - 1], rest[: letters - 1] + "…"]
    return "\n".join(wrapped).replace("\t", "")


def _show(axes: Axes, panel: Panel, side: float) -> None:
    axes.set_axis_off()
    axes.imshow(panel.image, extent=(0, 1, 1, 0), interpolation="none")
    if panel.box is not None:
        left, top, right, bottom = panel.box
        outline = [withStroke(linewidth=2, foreground="black")]  # so that it shows on a light picture
        box = Rectangle((left, top), right - left, bottom - top, fill=False, color=BOX_COLOUR, linewidth=1.2)
        axes.add_patch(box).set(path_effects=outline, clip_on=False)
    for line, (text, colour) in enumerate([(panel.caption, "black"), (panel.other_class, OTHER_CLASS_COLOUR)]):
        (text,), lettering = lettered([_fitted(text, 1.2 * side, lines=1)])  # in smaller type than the names
        top = -(GAP + line * SECOND_LINE) / side
        axes.text(0.5, top, text, size=7, ha="center", va="top", color=colour, transform=axes.transAxes, **lettering)
