"""The pages of a run's report."""

import math
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from tcpl_plugin.data.images import Box
from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.report.cases import Cards, Case
from tcpl_plugin.report.commands import Commands
from tcpl_plugin.report.site import Site, gallery_page
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

CLASSES_A_PAGE = 20


@dataclass(frozen=True)
class Tile:
    """A picture with a caption."""

    file: Path
    caption: str
    region: Box | None = None
    origin: Path | None = None
    """What `tcpl prune` calls it, if it is evidence."""


@dataclass(frozen=True)
class Strip:
    title: str
    tiles: list[Tile]


@dataclass(frozen=True)
class Gallery:
    """The run's evidence, class by class."""

    title: str
    about: str
    classes: dict[str, list[Strip]]


@dataclass(frozen=True)
class Suspects:
    """Labelled images whose label is probably wrong."""

    about: str
    tiles: list[Tile]


@dataclass(frozen=True)
class Report:
    """The report's contents, in the order that it shows them."""

    title: str
    health: str
    faults: list[Strip]
    verdict: str
    summary: list[str]
    accuracies: dict[str, str]
    warnings: list[str]
    next_steps: dict[str, str]
    """Each command, by what it is for."""
    rows: list[str]
    columns: dict[str, list[str]]
    """The table by class, with a cell for each of `rows`."""
    changed: list[Tile]
    unknown_groups: list[Strip]
    suspects: Suspects | None
    images_held: int
    gallery: Gallery | None
    cases: dict[str, list[Case]]
    figures: dict[str, str]
    charts: dict[str, Figure]

    @property
    def other_images(self) -> set[Path]:
        """Those of the user's that the pages copy, and that are not evidence."""
        galleries = self.gallery.classes.values() if self.gallery else []
        strips = [*self.faults, *self.unknown_groups, *(strip for strips in galleries for strip in strips)]
        tiles = [tile for strip in strips for tile in strip.tiles if tile.origin is None]
        tiles += [*self.changed, *(self.suspects.tiles if self.suspects else [])]
        return {tile.file for tile in tiles} | {case.path for cases in self.cases.values() for case in cases}


def write_pages(
    report: Report, classes: list[str], commands: Commands, scales: dict[Path, Scale], folder: Path, output: Output
) -> None:
    """The gallery has pages of its own, so the first page stays small however many classes there are."""
    output.clear(folder, folder / PAGE_PICTURES)
    cases = [case for group in report.cases.values() for case in group]
    site = Site(folder, output, scales, [case.path for case in cases])
    if (gallery := report.gallery) is not None:
        numbered = [(position, *entry) for position, entry in enumerate(gallery.classes.items())]
        last = math.ceil(len(numbered) / CLASSES_A_PAGE)
        for number in range(1, last + 1):
            shown = numbered[(number - 1) * CLASSES_A_PAGE : number * CLASSES_A_PAGE]
            values = {"gallery": gallery, "classes": shown, "number": number, "last": last, "commands": commands}
            site.page(gallery_page(number), "gallery.html", **values)
    charts = {title: site.chart(f"chart-{n}", figure) for n, (title, figure) in enumerate(report.charts.items())}
    data = Cards(site, classes, commands).data(cases)
    site.page(
        "index.html",
        "report.html",
        report=report,
        charts=charts,
        data=data,
        commands=commands,
        classes_a_page=CLASSES_A_PAGE,
    )
