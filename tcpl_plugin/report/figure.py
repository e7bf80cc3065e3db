"""Matplotlib figures: one explanation (TCPL's figure 4, IDC's figure 5), a report's charts, and their fonts."""

import logging
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from tcpl_plugin.data.images import Box, in_pixels, thumbnail
from tcpl_plugin.report.explanation import INEXACT_MAPS, SHOWN, Explanation, shown
from tcpl_plugin.report.site import RUNNER_UP_TINT, TINT, TINT_OPACITY, contrast_tints, tint_strength
from tcpl_plugin.utils.errors import bulleted

logger = logging.getLogger(__name__)

BOX_COLOUR = "#ffd000"
PANEL_INCHES = 2.1
PANEL_PIXELS = 448
LETTERS_A_PANEL = 24


def draw_explanation(explanation: Explanation) -> Figure:
    """A column for the contrast, and one for each main term: the image with its map above the cited picture."""
    main = shown(explanation.evidence)
    terms = main + explanation.weakest
    has_maps = any(term.map is not None for term in main)
    rows, columns = 1 + has_maps, 1 + max(len(terms), SHOWN)
    figure = Figure(figsize=(PANEL_INCHES * columns, (PANEL_INCHES + 0.2) * rows + 0.7), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    image = thumbnail(explanation.path, explanation.scale, PANEL_PIXELS)
    _show_contrast(grid[:, 0], image, explanation)
    for position, (term, column) in enumerate(zip(terms, grid.T[1:], strict=False)):
        if term.map is not None:
            tinted = _tinted(image, term.map, explanation.seen, term.picture.even)
            _show(column[0], tinted, term.region, "this part" if term.region else "no one part")
        kind = f"a labelled {term.domain} image" if term.labelled else "a target image (a guess)"
        caption = f"{term.contribution:+.2f}: looks like\n{kind}" if position < len(main) else "unused:\nleast like it"
        cited = term.picture
        _show(column[-1], _tinted(thumbnail(cited.file), cited.map, cited.seen, cited.even), cited.region, caption)
    lines, lettering = _title(explanation)
    figure.suptitle("\n".join(textwrap.fill(line, LETTERS_A_PANEL * columns) for line in lines), size=11, **lettering)
    if not explanation.exact_maps:
        figure.supxlabel(textwrap.fill(INEXACT_MAPS, LETTERS_A_PANEL * columns), size=9)
    return figure


def _show_contrast(column: np.ndarray, image: Image.Image, explanation: Explanation) -> None:
    contrast = explanation.contrast
    if contrast.map is None:
        _show(column[0], image, None, "the image")
        return
    for strength, colour in zip(contrast_tints(contrast.map), (TINT, RUNNER_UP_TINT), strict=True):
        image = _painted(image, strength, explanation.seen, colour)
    _show(column[0], image, None, f"leads by {contrast.margin:.3f}:\npink for, blue against")
    if contrast.runner_up_best is not None:
        cited = contrast.runner_up_best.picture
        _show(column[-1], thumbnail(cited.file), cited.region, "the runner-up's\nbest picture")


def _title(explanation: Explanation) -> tuple[list[str], dict[str, Any]]:
    (label, nearest, runner_up), lettering = lettered([explanation.label, explanation.nearest, explanation.runner_up])
    main = [term.contribution for term in shown(explanation.evidence)]
    addends = [f"{amount:.2f}" for amount in main]
    rest = explanation.score - sum(main)
    if abs(rest) >= 0.005:
        addends.append(f"{rest:.2f} not shown")
    total = " + ".join(addends).replace("+ -", "− ")
    lines = [
        f"{nearest} scores {explanation.score:.2f} = {total}",
        f"Next is {runner_up}, with {explanation.runner_up_score:.2f}",
    ]
    if label != nearest:
        lines.insert(0, f"The answer is {label}")
    return lines, lettering


def _tinted(image: Image.Image, values: np.ndarray | None, seen: Box, even: float) -> Image.Image:
    return image if values is None else _painted(image, tint_strength(values, even), seen, TINT)


def _painted(image: Image.Image, strength: np.ndarray, seen: Box, colour: tuple[int, int, int]) -> Image.Image:
    left, top, right, bottom = in_pixels(seen, *image.size)
    opacity = Image.fromarray((255 * TINT_OPACITY * strength).astype(np.uint8))
    mask = Image.new("L", image.size)
    mask.paste(opacity.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


def _show(axes: Axes, image: Image.Image, region: Box | None, title: str) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=9)
    if region is not None:
        left, top, right, bottom = region
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=BOX_COLOUR, linewidth=2))


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def loss_chart(log: list[dict[str, Any]]) -> Figure:
    figure, axes = _chart("step", "weighted loss")
    for name in log[0]["losses"]:
        axes.plot(
            [record["step"] for record in log], [record["losses"][name] for record in log], ".-", ms=2, label=name
        )
    axes.legend(frameon=False, fontsize=8)
    return figure


def rejection_chart(curve: dict[str, Any]) -> Figure:
    figure, axes = _chart("% rejected, the least confident first", "accuracy of the rest, %")
    axes.plot(100 * np.array(curve["rates"]), curve["accuracy"])
    return figure


@cache
def _family_with(letter: str) -> str | None:
    own = font_manager.findfont(font_manager.FontProperties())
    if letter.isspace() or font_manager.get_font(own).get_char_index(ord(letter)):
        return rcParams["font.family"][0]
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        with suppress(OSError, RuntimeError):
            # The last-resort font has every letter, as a box.
            if "Last" not in font.name and font_manager.get_font(font.fname).get_char_index(ord(letter)):
                return font.name
    return None


@cache
def _warn_once(changes: tuple[str, ...]) -> None:
    logger.warning(
        "Matplotlib knows no font for these names, so figures show them as follows. "
        "Install one, such as Noto Sans CJK, and delete Matplotlib's font cache:%s",
        bulleted(changes),
    )


def lettered(texts: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The texts as they can be drawn, and the options to draw them with. Code points stand in for the rest."""
    stand_ins = [text.encode("ascii", "backslashreplace").decode() for text in texts]
    shown = [text if all(map(_family_with, text)) else other for text, other in zip(texts, stand_ins, strict=True)]
    changes = tuple(f"{text}: {other}" for text, other in zip(texts, shown, strict=True) if text != other)
    if changes:
        _warn_once(changes)
    families = dict.fromkeys(filter(None, map(_family_with, " " + "".join(shown))))
    return shown, {"family": list(families), "parse_math": False}
