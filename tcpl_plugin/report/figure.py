"""One explanation as a figure (TCPL's figure 4, IDC's figure 5)."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from tcpl_plugin.data.images import Box, in_pixels, thumbnail
from tcpl_plugin.report import tint
from tcpl_plugin.report.explanation import INEXACT_MAPS, SHOWN, Explanation, shown
from tcpl_plugin.report.lettering import lettered

BOX_COLOUR = "#ffd000"
PANEL_INCHES = 2.1
PANEL_PIXELS = 448
LETTERS_A_PANEL = 24


def draw_explanation(explanation: Explanation) -> Figure:
    """A column for the contrast, and one for each main term: the image with its map above the cited picture."""
    main = shown(explanation.evidence)
    terms, has_maps = main + explanation.weakest, any(term.map is not None for term in main)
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
    for strength, colour in zip(tint.sides(contrast.map), (tint.COLOUR, tint.AGAINST), strict=True):
        image = _painted(image, strength, explanation.seen, colour)
    _show(column[0], image, None, f"leads by {contrast.margin:.3f}:\npink for, blue against")
    if contrast.runner_up_best is not None:
        cited = contrast.runner_up_best.picture
        _show(column[-1], thumbnail(cited.file), cited.region, "the runner-up's\nbest picture")


def _title(explanation: Explanation) -> tuple[list[str], dict[str, Any]]:
    (label, nearest, runner_up), lettering = lettered([explanation.label, explanation.nearest, explanation.runner_up])
    main = [term.contribution for term in shown(explanation.evidence)]
    addends, rest = [f"{amount:.2f}" for amount in main], explanation.score - sum(main)
    total = " + ".join(addends + [f"{rest:.2f} not shown"] * (abs(rest) >= 0.005)).replace("+ -", "− ")
    lines = [
        f"{nearest} scores {explanation.score:.2f} = {total}",
        f"Next is {runner_up}, with {explanation.runner_up_score:.2f}",
    ]
    return [f"The answer is {label}"] * (label != nearest) + lines, lettering


def _tinted(image: Image.Image, values: np.ndarray | None, seen: Box, even: float) -> Image.Image:
    return image if values is None else _painted(image, tint.strength(values, even), seen, tint.COLOUR)


def _painted(image: Image.Image, strength: np.ndarray, seen: Box, colour: tuple[int, int, int]) -> Image.Image:
    left, top, right, bottom = in_pixels(seen, *image.size)
    opacity = Image.fromarray((255 * tint.OPACITY * strength).astype(np.uint8))
    mask = Image.new("L", image.size)
    mask.paste(opacity.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


def _show(axes: Axes, image: Image.Image, region: Box | None, title: str) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=9)
    if region is not None:
        left, top, right, bottom = region
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=BOX_COLOUR, linewidth=2))
