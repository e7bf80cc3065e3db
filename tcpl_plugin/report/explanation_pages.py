"""What `tcpl explain` writes: pages, explanations.json and maps.npz."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.images import PAGE_PICTURES
from tcpl_plugin.errors import TcplError
from tcpl_plugin.files import write_text
from tcpl_plugin.report.explanation import Explanation, Term
from tcpl_plugin.report.site import Site

IMAGES_A_PAGE = 25
DATA_FILE = "explanations.json"
MAPS_FILE = "maps.npz"


def _replaced_files(folder: Path) -> list[Path]:
    pages = [file for file in folder.glob("index*.html") if re.fullmatch(r"index(-\d+)?", file.stem)]
    return [*pages, *folder.glob(MAPS_FILE), *folder.glob(f"{PAGE_PICTURES}/*.jpg")]


def check_destination(folder: Path, inputs: Sequence[Path]) -> None:
    replaced, given = _replaced_files(folder), {path.resolve() for path in inputs}
    if (folder / DATA_FILE).exists():
        replaced = [file for file in replaced if file.resolve() in given]
    if replaced:
        raise TcplError(f"{replaced[0]} would be replaced. Choose another --out.")


def write_explanations(explanations: list[Explanation], folder: Path) -> None:
    write_text(folder / DATA_FILE, "[]")  # claims the folder, so that an interrupted attempt can be repeated
    for stale in _replaced_files(folder):
        stale.unlink()
    site = Site(folder)
    site.pages("index", "explanations.html", explanations, IMAGES_A_PAGE, total=len(explanations))
    write_text(folder / DATA_FILE, json.dumps([_record(item, site) for item in explanations], indent=1))
    maps: dict[str, Any] = {
        str(position): np.stack(found)
        for position, item in enumerate(explanations)
        if (found := [term.map for term in item.evidence if term.map is not None])
    }
    if maps:
        np.savez_compressed(folder / MAPS_FILE, **maps)


def _record(item: Explanation, site: Site) -> dict[str, Any]:
    return {
        "path": str(item.path),
        "label": item.label,
        "score": item.score,
        "confidence": item.confidence,
        "evidence": [_term(term, site) for term in item.evidence],
        "rest": item.rest,
        "runner_up": {"label": item.runner_up, "score": item.runner_up_score},
    }


def _term(term: Term, site: Site) -> dict[str, Any]:
    record = {name: getattr(term, name) for name in ("unit", "contribution", "similarity", "weight", "domain")}
    record |= {"image": site.copy(term.picture.file, term.picture.region)[0], "origin": str(term.origin)}
    return record if term.box is None else record | {"box": term.box}
