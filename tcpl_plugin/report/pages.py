"""Writing the pages of a run's report, of `tcpl suggest` and of `tcpl explain`."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.classes import TYPO_CLOSENESS, UNKNOWN
from tcpl_plugin.data.domains import CORRECTED, Domain
from tcpl_plugin.data.images import Box
from tcpl_plugin.data.tables import GAPS
from tcpl_plugin.evaluation.verdict import CHOSEN
from tcpl_plugin.report.cases import Cards, Case
from tcpl_plugin.report.explanation import Contrast, Explanation, Term
from tcpl_plugin.report.site import Commands, SingleFileSite, Site, gallery_page
from tcpl_plugin.utils.files import FORMULA_STARTS, digest_of
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

CLASSES_A_PAGE = 20

PAGE_FILE = "index.html"
DATA_FILE = "explanations.json"
MAPS_FILE = "maps.npz"
CITED_MAPS_FILE = "cited_maps.npz"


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


@dataclass(frozen=True)
class Worksheet:
    """Images for a person to judge."""

    images: Domain
    classes: list[str]
    cases: Sequence[Case] | None
    """The model's answer for each image, or None where the person must not see it."""
    commands: Commands
    next_command: str
    """What to run on the saved labels, up to where their file's name goes."""
    drawn: Sequence[str] = ()
    """How each image was drawn, if not by choice."""
    head: str = ""
    """The name of the one that answered."""

    def site(self, kind: type[Site], folder: Path, output: Output) -> Site:
        return kind(folder, output, dict.fromkeys(self.images.paths, self.images.scale), self.images.paths)

    def data(self, site: Site, stem: str) -> dict[str, Any]:
        """A browser keeps a page's labels under `key`, so other images never inherit them."""
        data = Cards(site, self.classes, self.commands, self.head).data(self.cases or self.images.paths)
        for record, digest in zip(data["cases"], self.images.digests, strict=True):
            record["fingerprint"] = f"x{digest[:16]}"  # the letter keeps a spreadsheet from reading a number
        for record, drawn in zip(data["cases"], self.drawn, strict=False):
            record["drawn"] = drawn
        return data | {
            "blind": self.cases is None,
            "unknown": UNKNOWN,
            "chosen": CHOSEN,
            "corrected": CORRECTED,
            "key": digest_of([stem, self.images.digests, list(map(str, self.images.paths)), self.drawn]),
            "stem": re.sub(r"[^\w-]+", "-", stem).strip("-") or "saved",  # a browser would change other characters
            "command": self.next_command,
            "newRun": None if self.cases is None else str(self.commands.new_run),  # a sample trains nothing
            "gaps": sorted(GAPS),
            "typoCloseness": TYPO_CLOSENESS,
            "formulaStarts": FORMULA_STARTS,
        }


def write_labelling(sheet: Worksheet, page: Path, output: Output) -> None:
    site = sheet.site(SingleFileSite, page.parent, output)
    data = sheet.data(site, page.stem) | {"savesSkipped": True}
    site.page(page.name, "labelling.html", data=data, commands=sheet.commands)


def checked_output(folder: Path, inputs: Collection[Path | None]) -> Output:
    output = Output("explain", inputs)
    output.check(*(folder / name for name in [PAGE_FILE, DATA_FILE, MAPS_FILE, CITED_MAPS_FILE]))
    output.check(*output.files_in(folder, folder / PAGE_PICTURES))
    return output


def write_explanations(sheet: Worksheet, folder: Path, output: Output, why_not: Sequence[str] = ()) -> None:
    output.clear(folder, folder / PAGE_PICTURES)
    sheet = replace(sheet, drawn=[CORRECTED] * len(sheet.images))
    site = sheet.site(Site, folder, output)
    explained = [(case, case.explanation) for case in sheet.cases or () if case.explanation]
    # Images in memory have no path that a file of labels could name.
    options = {"correctable": all(path.is_file() for path in sheet.images.paths), "opensWhyNot": bool(why_not)}
    site.page(PAGE_FILE, "explanations.html", data=sheet.data(site, "corrections") | options, commands=sheet.commands)
    output.write_text(folder / DATA_FILE, json.dumps([_record(*pair, site, why_not) for pair in explained], indent=1))
    _write_maps([[term.map for term in item.evidence] for _, item in explained], folder / MAPS_FILE, output)
    cited = [[term.picture.map for term in item.evidence] for _, item in explained]
    _write_maps(cited, folder / CITED_MAPS_FILE, output)


def _write_maps(maps: list[list[Any]], file: Path, output: Output) -> None:
    stacked = {str(row): np.stack(terms) for row, terms in enumerate(maps) if terms and terms[0] is not None}
    if stacked:
        with output.writing(file) as partial:
            np.savez_compressed(partial, **stacked)  # type: ignore[arg-type]


def _record(case: Case, item: Explanation, site: Site, why_not: Sequence[str]) -> dict[str, Any]:
    return {
        "path": str(item.path),
        "label": item.label,
        "nearest": item.nearest,
        "true_label": case.truth,
        "source_only_label": case.before,
        "score": item.score,
        "confidence": item.confidence,
        "evidence": [_term(term, site) for term in item.evidence],
        "rest": item.rest,
        "runner_up": {"label": item.runner_up, "score": item.runner_up_score},
        "contrast": _contrast(item.contrast, site),
        "why_not": [
            {"label": name, "score": rival.score, "evidence": [_term(term, site) for term in rival.evidence]}
            for name, rival in item.rivals.items()
            if name in why_not
        ],
        "seen": item.seen,
        "exact_maps": item.exact_maps,
    }


def _contrast(contrast: Contrast, site: Site) -> dict[str, Any]:
    return {
        "margin": contrast.margin,
        "map": None if contrast.map is None else contrast.map.tolist(),
        "best": contrast.best and _term(contrast.best, site),
        "runner_up_best": contrast.runner_up_best and _term(contrast.runner_up_best, site),
    }


def _term(term: Term, site: Site) -> dict[str, Any]:
    record = {
        name: getattr(term, name) for name in ("unit", "contribution", "similarity", "weight", "domain", "labelled")
    }
    # A prototype is one patch of its picture, and an example is all of it.
    patch = term.picture.region if term.picture.map is None else None
    record |= {"image": site.copy(term.picture.file, patch)[0], "origin": str(term.origin)}
    return record if term.box is None else record | {"box": term.box}
