"""What `tcpl explain` writes: index.html, explanations.json and maps.npz."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.explanation import Explanation, Term
from tcpl_plugin.report.labelling_pages import Worksheet
from tcpl_plugin.report.site import Site
from tcpl_plugin.utils import signatures
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

PAGE_FILE = "index.html"
DATA_FILE = "explanations.json"
MAPS_FILE = "maps.npz"
CORRECTIONS_FILE = "corrections.csv"


def checked_output(folder: Path, inputs: Collection[Path | None]) -> Output:
    output = Output("explain", inputs, signatures.pages(folder))
    output.check(*(folder / name for name in [PAGE_FILE, DATA_FILE, MAPS_FILE]))
    output.check(*output.files_in(folder, folder / PAGE_PICTURES))
    return output


def write_explanations(sheet: Worksheet, folder: Path, output: Output) -> None:
    output.clear(folder, folder / PAGE_PICTURES)
    site, explained = sheet.site(Site, folder, output), [(c, c.explanation) for c in sheet.cases if c.explanation]
    # Images in memory have no path that a file of labels could name.
    correctable = all(case.path.is_file() for case in sheet.cases)
    site.page(PAGE_FILE, "explanations.html", data=sheet.data(site, CORRECTIONS_FILE), correctable=correctable)
    output.write_text(folder / DATA_FILE, json.dumps([_record(*pair, site) for pair in explained], indent=1))
    maps: dict[str, Any] = {
        str(position): np.stack(found)
        for position, (_, item) in enumerate(explained)
        if (found := [term.map for term in item.evidence if term.map is not None])
    }
    if maps:
        with output.writing(folder / MAPS_FILE) as partial:
            np.savez_compressed(partial, **maps)


def _record(case: Case, item: Explanation, site: Site) -> dict[str, Any]:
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
    }


def _term(term: Term, site: Site) -> dict[str, Any]:
    record = {
        name: getattr(term, name) for name in ("unit", "contribution", "similarity", "weight", "domain", "labelled")
    }
    record |= {"image": site.copy(term.picture.file, term.picture.region)[0], "origin": str(term.origin)}
    return record if term.box is None else record | {"box": term.box}
