"""What `tcpl explain` writes: index.html, explanations.json, and the maps."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tcpl_plugin.data.domains import CORRECTED
from tcpl_plugin.report.cases import Case
from tcpl_plugin.report.explanation import Contrast, Explanation, Term
from tcpl_plugin.report.labelling_pages import Worksheet
from tcpl_plugin.report.site import Site
from tcpl_plugin.utils.outputs import PAGE_PICTURES, Output

PAGE_FILE = "index.html"
DATA_FILE = "explanations.json"
MAPS_FILE = "maps.npz"
CITED_MAPS_FILE = "cited_maps.npz"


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
