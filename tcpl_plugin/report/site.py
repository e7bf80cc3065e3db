"""A folder of static pages that holds its own copy of every picture, so that it opens offline and anywhere."""

import base64
import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from tcpl_plugin.data.images import Box, in_pixels, jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.evaluation.faithfulness import SHOWN
from tcpl_plugin.outputs import PAGE_PICTURES, Output
from tcpl_plugin.report.explanation import Picture
from tcpl_plugin.report.figure import HEAT_COLOURS


def page_name(stem: str, number: int) -> str:
    return f"{stem}.html" if number == 1 else f"{stem}-{number}.html"


def _placement(region: Box) -> str:
    left, top, right, bottom = region
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


def _heat_picture(values: np.ndarray) -> str:
    """A map as an inline picture of one pixel a cell, which the browser smooths."""
    scaled = (values - values.min()) / max(float(np.ptp(values)), 1e-9)
    buffer = io.BytesIO()
    Image.fromarray(matplotlib.colormaps[HEAT_COLOURS](scaled, bytes=True)).save(buffer, "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


class Site:
    """Pictures are named by a count, never by a user's text."""

    def __init__(self, folder: Path, output: Output, scales: dict[Path, Scale]) -> None:
        self.folder, self.output, self.scales = folder, output, scales
        self._copies: dict[Picture, tuple[str, float]] = {}
        self._templates = Environment(
            loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        self._templates.globals.update(copy=self.copy, page_name=page_name, SHOWN=SHOWN)
        self._templates.filters.update(placement=_placement, heat_picture=_heat_picture)

    def copy(self, file: Path, region: Box | None = None) -> tuple[str, float]:
        """The relative path, and the width over the height, of a small copy of an image or of a part of it."""
        picture = Picture(file, region)
        if picture not in self._copies:
            image = thumbnail(file, self.scales.get(file, NO_SCALE))
            image = image if region is None else image.crop(in_pixels(region, *image.size))
            name = f"{PAGE_PICTURES}/{len(self._copies)}.jpg"
            self.output.write_bytes(self.folder / name, jpeg_bytes(image))
            self._copies[picture] = name, image.width / image.height
        return self._copies[picture]

    def chart(self, name: str, figure: Figure) -> str:
        with self.output.writing(self.folder / PAGE_PICTURES / f"{name}.png") as partial:
            figure.savefig(partial, dpi=110)
        return f"{PAGE_PICTURES}/{name}.png"

    def page(self, name: str, template: str, **values: Any) -> None:
        self.output.write_text(self.folder / name, self._templates.get_template(template).render(values))

    def pages(self, stem: str, template: str, items: list[Any], per_page: int, **values: Any) -> None:
        starts = range(0, len(items), per_page)
        for number, start in enumerate(starts, 1):
            shown = items[start : start + per_page]
            self.page(
                page_name(stem, number), template, items=shown, stem=stem, number=number, last=len(starts), **values
            )
