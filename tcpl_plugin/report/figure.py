"""One explanation as a figure (TCPL's figure 4, IDC's figure 5)."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL.Image import Image

from tcpl_plugin.data.images import Box, thumbnail
from tcpl_plugin.evaluation.faithfulness import SHOWN
from tcpl_plugin.report.lettering import lettered

if TYPE_CHECKING:
    from tcpl_plugin.report.explanation import Explanation

BOX_COLOUR = "#ffb000"
HEAT_COLOURS = "inferno"


def _show(axes: Axes, image: Image, region: Box | None, title: str) -> None:
    axes.imshow(image, extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=9, parse_math=False)
    if region is not None:
        left, top, right, bottom = region
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=BOX_COLOUR, linewidth=2.5))


def draw_explanation(explanation: "Explanation") -> Figure:
    """A column for each main piece of evidence: the image, its similarity map if any, and the training image."""
    main = explanation.evidence[:SHOWN]
    terms, has_maps = main + explanation.weakest, any(term.map is not None for term in main)
    rows, columns = 2 + has_maps, max(len(terms), SHOWN)
    figure = Figure(figsize=(2.1 * columns, 2.1 * rows + 0.8), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    image = thumbnail(explanation.path, explanation.scale)
    for position, (term, column) in enumerate(zip(terms, grid.T, strict=False)):
        _show(column[0], image, term.region, "this patch" if term.region else "this image")
        if term.map is not None:
            _show(column[1], image, None, "similarity")
            left, top, right, bottom = explanation.seen
            heat = {"cmap": HEAT_COLOURS, "alpha": 0.6, "interpolation": "bicubic", "aspect": column[1].get_aspect()}
            column[1].imshow(term.map, extent=(left, right, bottom, top), **heat)
            column[1].set(xlim=(0, 1), ylim=(1, 0))
        relation = f"looks like that, in the {term.domain}" if position < len(main) else "would gain least from"
        product = f"{term.similarity:.2f} × {term.weight:.2f} = {term.contribution:.2f}"
        _show(column[-1], thumbnail(term.picture.file), term.picture.region, f"{relation}\n{product}")
    shown = sum(term.contribution for term in main)
    (label, runner_up), lettering = lettered([explanation.label, explanation.runner_up])
    figure.suptitle(
        f"{label}: {explanation.score:.2f} = {shown:.2f} shown + {explanation.score - shown:.2f} more\n"
        f"runner-up {runner_up}: {explanation.runner_up_score:.2f}",
        fontsize=11,
        **lettering,
    )
    return figure
