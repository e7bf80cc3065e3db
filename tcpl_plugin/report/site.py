"""Static pages that hold their own copy of every picture, so that they open offline and anywhere."""

import base64
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tcpl_plugin.data.images import THUMBNAIL_SIDE, Box, in_pixels, jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.report.explanation import Picture
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

LARGE_SIDE = 512


def page_name(stem: str, number: int) -> str:
    return f"{stem}.html" if number == 1 else f"{stem}-{number}.html"


def _placement(region: Box) -> str:
    left, top, right, bottom = region
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


class Site:
    """A folder of pages. Pictures are named by a count, never by a user's text. Those in `large` keep more detail."""

    def __init__(self, folder: Path, output: Output, scales: dict[Path, Scale], large: Collection[Path] = ()) -> None:
        self.folder, self.output, self.scales, self.large = folder, output, scales, set(large)
        self._copies: dict[Picture, tuple[str, float]] = {}
        self._templates = Environment(
            loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        self._templates.globals.update(copy=self.copy, page_name=page_name)
        self._templates.filters.update(placement=_placement)
        self._templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}

    def copy(self, file: Path, region: Box | None = None) -> tuple[str, float]:
        """The address, and the width over the height, of a small copy of an image or of a part of it."""
        picture = Picture(file, region)
        if picture not in self._copies:
            side = LARGE_SIDE if file in self.large else THUMBNAIL_SIDE
            image = thumbnail(file, self.scales.get(file, NO_SCALE), side)
            image = image if region is None else image.crop(in_pixels(region, *image.size))
            self._copies[picture] = self._keep(jpeg_bytes(image)), round(image.width / image.height, 4)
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

    def _keep(self, jpeg: bytes) -> str:
        name = f"{PAGE_PICTURES}/{len(self._copies)}.jpg"
        self.output.write_bytes(self.folder / name, jpeg)
        return name


class SingleFileSite(Site):
    """Its pictures lie inside the page, which can be sent to someone as it is."""

    def _keep(self, jpeg: bytes) -> str:
        return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
