"""The pages of a run's report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcpl_plugin.data.images import Box
from tcpl_plugin.report.cases import Cards, Case
from tcpl_plugin.report.commands import Commands
from tcpl_plugin.report.site import Site, gallery_page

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
    about: str
    strips: dict[str, list[Strip]]
    """By class."""


@dataclass(frozen=True)
class Suspects:
    """Labelled images whose label is probably wrong."""

    about: str
    tiles: list[Tile]


def write_pages(
    site: Site,
    classes: list[str],
    commands: Commands,
    head: str,
    gallery: Gallery | None,
    cases: dict[str, list[Case]],
    **shown: Any,
) -> None:
    """`shown` is the rest of what report.html shows. The gallery has pages of its own, so the first stays small."""
    gallery = gallery or Gallery("", {})
    numbered = [(position, *entry) for position, entry in enumerate(gallery.strips.items())]
    pages = [numbered[start : start + CLASSES_A_PAGE] for start in range(0, len(numbered), CLASSES_A_PAGE)]
    for number, page in enumerate(pages, 1):
        place = {"number": number, "last": len(pages)}
        site.page(gallery_page(number), "gallery.html", about=gallery.about, classes=page, commands=commands, **place)
    links = {name: f"{gallery_page(position // CLASSES_A_PAGE + 1)}#class-{position}" for position, name, _ in numbered}
    data = Cards(site, classes, commands, head).data([case for group in cases.values() for case in group])
    site.page("index.html", "report.html", links=links, cases=cases, data=data, commands=commands, **shown)
