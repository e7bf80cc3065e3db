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
        _show(column[0], image, term.region, "this part" if term.region else "this image")
        if term.map is not None:
            _show(column[1], image, None, "where it matches")
            left, top, right, bottom = explanation.seen
            heat = {"cmap": HEAT_COLOURS, "alpha": 0.6, "interpolation": "bicubic", "aspect": column[1].get_aspect()}
            column[1].imshow(term.map, extent=(left, right, bottom, top), **heat)
            column[1].set(xlim=(0, 1), ylim=(1, 0))
        kind = f"a labelled {term.domain} image" if term.labelled else "a target image (a guess)"
        caption = f"looks like this, from\n{kind}" if position < len(main) else "had no part:\nthe least like it"
        _show(column[-1], thumbnail(term.picture.file), term.picture.region, caption)
    sizes = [abs(term.contribution) for term in explanation.evidence]
    share = sum(sizes[:SHOWN]) / max(sum(sizes) + abs(explanation.rest), 1e-9)
    addends = " + ".join(f"{term.contribution:.1f}" for term in main)
    more = "" if share > 0.999 else f" + {explanation.score - sum(term.contribution for term in main):.1f} not shown"
    (label, nearest, runner_up), lettering = lettered([explanation.label, explanation.nearest, explanation.runner_up])
    figure.suptitle(
        f"{label}, {explanation.confidence:.0%} sure\n{nearest} scores {explanation.score:.1f} = {addends}{more}; "
        f"{runner_up} comes next with {explanation.runner_up_score:.1f}",
        fontsize=11,
        **lettering,
    )
    return figure
