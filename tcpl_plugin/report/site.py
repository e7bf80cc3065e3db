"""What all pages share: their own copies of the pictures, the commands that they show, and their words and tints."""

import base64
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from tcpl_plugin.data.images import THUMBNAIL_SIDE, Box, in_pixels, jpeg_bytes, thumbnail
from tcpl_plugin.data.scaling import NO_SCALE, Scale
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LARGE_SIDE = 512

NO_GRID = "This backbone gives one vector for a whole image, and no grid of patches, so no picture has a box or a tint."

TINT = (255, 0, 150)
"""One that few photographs have, and that shows on both black and white."""
RUNNER_UP_TINT = (0, 140, 255)
"""For the runner-up. Colour-blind readers can tell it from the first."""
TINT_OPACITY = 0.55
"""Where a map is highest."""


def gallery_page(number: int) -> str:
    return "gallery.html" if number == 1 else f"gallery-{number}.html"


def _placement(region: Box) -> str:
    left, top, right, bottom = region
    return f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"


class Site:
    """A folder of pages. Pictures are named by a count, never by a user's text. Those in `large` keep more detail."""

    def __init__(self, folder: Path, output: Output, scales: dict[Path, Scale], large: Collection[Path] = ()) -> None:
        self.folder = folder
        self.output = output
        self.scales = scales
        self.large = set(large)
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


@dataclass(frozen=True)
class Commands:
    run: Path
    new_run: Path
    """How the name of a new run begins. A page's script ends it with a hash of what goes into that run."""
    version: int = 0
    """Tells the run from an earlier one in the same folder."""

    def on_run(self, command: str, *arguments: object) -> str:
        return shlex.join(["tcpl", command, str(self.run), *map(str, arguments)])

    def train(self, *arguments: object) -> str:
        """A page's script adds --out."""
        return shlex.join(["tcpl", "train", "--from", str(self.run), *map(str, arguments)])

    def pruning(self) -> dict[str, str]:
        """What a page's script makes `tcpl prune` from. The browser keeps the ticks under `key`."""
        return {"command": self.on_run("prune"), "newRun": str(self.new_run), "key": f"{self.version}/{self.run}"}


class Wording(NamedTuple):
    answers: str = ""
    """How the head answers."""
    unit: str = ""
    """What a card calls a piece of evidence, before its number. An example is just its image."""
    tint: str = "Pink marks where the likeness is above its average, so an even likeness has none."
    box: str = "A box marks the fifth of a picture with the most likeness, if one stands out."


_HEADS = {
    "examples": Wording("A class scores by the image's likeness to the nearest labelled images of that class."),
    "prototype": Wording(
        "A prototype is a patch of a training image that stands for its class, and a class scores by how well each "
        "of its prototypes matches a patch of the image.",
        unit="prototype",
        tint="Pink, on the image alone, marks parts that are more like the prototype than the rest, if any are. It can "
        "be strongest outside the box, as where another prototype has taken that patch.",
        box="Boxes mark the prototype and the match that counts.",
    ),
    "memory": Wording(
        "A slot holds one whole labelled image and a value, and a class scores by the image's likeness to "
        "its nearest slots, each weighted by its value.",
        unit="slot",
    ),
    "linear": Wording("A class scores by a weighted sum of the image's features, so there are no pictures to cite."),
}


def wording_of(head: str) -> Wording:
    return _HEADS.get(head, Wording())


def head_in_words(head: str) -> str:
    return f"This run has the {head} head. {wording_of(head).answers}".strip()


def tint_strength(values: np.ndarray, even: float = 0) -> np.ndarray:
    """From 0 at the map's mean to 1 at its peak. A peak under twice the mean gets less, so a flat map gets none."""
    values = values - even / values.size
    mean = float(values.mean())
    return (values - mean).clip(min=0) / max(float(values.max()) - mean, abs(mean), 1e-9)


def contrast_tints(contrast: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How strongly each cell speaks for the answer, and for the runner-up: from 0 to 1, on one scale."""
    scaled = contrast / max(float(abs(contrast).max()), 1e-9)
    return scaled.clip(min=0), (-scaled).clip(min=0)
