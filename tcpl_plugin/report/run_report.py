"""The pages of a run's report."""

from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from tcpl_plugin.data.scaling import Scale
from tcpl_plugin.report.cases import Cards, Case, Illustrations
from tcpl_plugin.report.explanation import Picture
from tcpl_plugin.report.site import Site
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

CLASSES_A_PAGE = 5


@dataclass(frozen=True)
class Strip:
    title: str
    pictures: list[tuple[str, Picture]]
    warning: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    about: str
    classes: dict[str, list[Strip]]


@dataclass(frozen=True)
class Opening:
    """What adapting did."""

    verdict: str
    sentence: str
    accuracy: dict[str, tuple[float | None, float]]
    """Before and after, by how it was found."""
    shares: dict[str, dict[str, float]]
    """Of each class, by column."""
    changes: str
    changed: list[Case]
    unknown_groups: list[Strip]


@dataclass(frozen=True)
class Report:
    title: str
    opening: Opening
    figures: dict[str, str]
    warnings: list[str]
    charts: dict[str, Figure]
    gallery: Gallery | None
    cases: dict[str, list[Case]]
    illustrations: Illustrations | None
    scales: dict[Path, Scale]


def write_report(report: Report, folder: Path, output: Output) -> None:
    """The gallery has pages of its own, so the first page stays small however many classes there are."""
    output.clear(folder, folder / PAGE_PICTURES)
    cases = [case for group in report.cases.values() for case in group]
    site = Site(folder, output, report.scales, [case.path for case in cases + report.opening.changed])
    if (gallery := report.gallery) is not None:
        classes = [(position, *entry) for position, entry in enumerate(gallery.classes.items())]
        site.pages("gallery", "gallery.html", classes, CLASSES_A_PAGE, title=gallery.title, about=gallery.about)
    charts = {title: site.chart(f"chart-{n}", figure) for n, (title, figure) in enumerate(report.charts.items())}
    data = Cards(site, report.illustrations).data(cases)
    site.page("index.html", "report.html", report=report, charts=charts, data=data, classes_a_page=CLASSES_A_PAGE)
