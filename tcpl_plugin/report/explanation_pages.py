"""What `tcpl explain` writes: pages, explanations.json and maps.npz."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin import signatures
from tcpl_plugin.outputs import PAGE_PICTURES, Output
from tcpl_plugin.report.explanation import Explanation, Term
from tcpl_plugin.report.site import Site, page_name

IMAGES_A_PAGE = 25
DATA_FILE = "explanations.json"
MAPS_FILE = "maps.npz"


def checked_output(folder: Path, count: int, inputs: Collection[Path | None]) -> Output:
    """For the explanations of `count` images."""
    output = Output("explain", inputs, signatures.pages(folder))
    pages = [page_name("index", start // IMAGES_A_PAGE + 1) for start in range(0, count, IMAGES_A_PAGE)]
    output.check(*(folder / name for name in [*pages, DATA_FILE, MAPS_FILE]))
    output.check(*output.files_in(folder, folder / PAGE_PICTURES))
    return output


def write_explanations(explanations: list[Explanation], folder: Path, output: Output) -> None:
    output.clear(folder, folder / PAGE_PICTURES)
    site = Site(folder, output, {item.path: item.scale for item in explanations})
    site.pages("index", "explanations.html", explanations, IMAGES_A_PAGE, total=len(explanations))
    output.write_text(folder / DATA_FILE, json.dumps([_record(item, site) for item in explanations], indent=1))
    maps: dict[str, Any] = {
        str(position): np.stack(found)
        for position, item in enumerate(explanations)
        if (found := [term.map for term in item.evidence if term.map is not None])
    }
    if maps:
        with output.writing(folder / MAPS_FILE) as partial:
            np.savez_compressed(partial, **maps)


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
    record = {
        name: getattr(term, name) for name in ("unit", "contribution", "similarity", "weight", "domain", "labelled")
    }
    record |= {"image": site.copy(term.picture.file, term.picture.region)[0], "origin": str(term.origin)}
    return record if term.box is None else record | {"box": term.box}
