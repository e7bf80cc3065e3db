"""Static pages that hold their own copy of every picture, so that they open offline and anywhere."""

import base64
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tcpl_plugin.data.images import THUMBNAIL_SIDE, Box, in_pixels, jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LARGE_SIDE = 512


def gallery_page(number: int) -> str:
    return "gallery.html" if number == 1 else f"gallery-{number}.html"


def _placement(region: Box) -> str:
    left, top, right, bottom = region
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


class Site:
    """A folder of pages. Pictures are named by a count, never by a user's text. Those in `large` keep more detail."""

    def __init__(self, folder: Path, output: Output, scales: dict[Path, Scale], large: Collection[Path] = ()) -> None:
        self.folder, self.output, self.scales, self.large = folder, output, scales, set(large)
        self._copies: dict[tuple[Path, Box | None], tuple[str, float]] = {}
        self._templates = Environment(
            loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        self._templates.globals.update(copy=self.copy, gallery_page=gallery_page)
        self._templates.filters.update(placement=_placement)
        self._templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}

    def copy(self, file: Path, region: Box | None = None) -> tuple[str, float]:
        """The address, and the width over the height, of a small copy of an image or of a part of it."""
        if (file, region) not in self._copies:
            side = LARGE_SIDE if file in self.large else THUMBNAIL_SIDE
            image = thumbnail(file, self.scales.get(file, NO_SCALE), side)
            image = image if region is None else image.crop(in_pixels(region, *image.size))
            self._copies[file, region] = self._keep(jpeg_bytes(image)), round(image.width / image.height, 4)
        return self._copies[file, region]

    def chart(self, name: str, figure: "Figure") -> str:
        with self.output.writing(self.folder / PAGE_PICTURES / f"{name}.png") as partial:
            figure.savefig(partial, dpi=110)
        return f"{PAGE_PICTURES}/{name}.png"

    def page(self, name: str, template: str, **values: Any) -> None:
        self.output.write_text(self.folder / name, self._templates.get_template(template).render(values))

    def _keep(self, jpeg: bytes) -> str:
        name = f"{PAGE_PICTURES}/{len(self._copies)}.jpg"
        self.output.write_bytes(self.folder / name, jpeg)
        return name


class SingleFileSite(Site):
    """Its pictures lie inside the page, which can be sent to someone as it is."""

    def _keep(self, jpeg: bytes) -> str:
        return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
