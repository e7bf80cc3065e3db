"""Knowing our own files by their contents: those of release 0.1, which kept no record, and a run's machine files."""

import re
from pathlib import Path

from tcpl_plugin.utils.outputs import recorded

CONFIG_HEADING = "# The settings of a tcpl run. This file is also a recipe."
PREDICTIONS = rb"\Apath,label,confidence,rejected\r\n"
SCORES = rb"\Apath,label,importance\r\n"
ONNX_MODEL = rb"evidence_images\x12[\s\S]{1,5}\{[^\0]*\Z"
_PAGE = rb'\A<!doctype html>[\s\S]*<link rel="icon" href="data:,">[\s\S]*color: #1c2330; background: #f4f5f7'
_TABLE_TITLE = rb"(Accuracy of the last model|No target labels: the)"
# Nobody edits these, so one that differs from its record has grown or been cut short, and is still ours.
_MACHINE_FILES = {
    "model.safetensors": rb'\A[\s\S]{8}\{"__metadata__":\{"tcpl":',
    "checkpoint.pt": rb"\APK[\s\S]{,200}format[\s\S]{,20}trainer",
    "metrics.json": rb'\A\{\n  "format": \d+,\n  "steps"',
    "log.jsonl": rb'\A(\{"step": \d+, "losses"|\Z)',
    "result.json": rb'\A\{\n "format": \d+,\n "(accuracy|seconds|error)"',
}
_STUB = rb"\A(\{\n[\s\S]{,32})?\Z"  # too short for a signature
HEAD_BYTES, TAIL_BYTES = 2**12, 2**24


def _bears(file: Path, signature: bytes) -> bool:
    if not file.is_file() or file.is_symlink():
        return False
    with file.open("rb") as stream:
        if signature is not ONNX_MODEL:
            return bool(re.search(signature, stream.read(HEAD_BYTES)))
        stream.seek(max(0, file.stat().st_size - TAIL_BYTES))  # its metadata comes last
        return bool(re.search(signature, stream.read()))


def unrecorded(file: Path, signature: bytes) -> set[Path]:
    """The file, if it bears the signature and the record has nothing to say of it."""
    return {file} if _bears(file, signature) and file.name not in recorded(file.parent) else set()


def machine_file(file: Path) -> set[Path]:
    is_stub = _bears(file, _STUB) and file.name in recorded(file.parent)
    return {file} if is_stub or _bears(file, _MACHINE_FILES[file.name]) else set()


def _named_in(files: set[Path], name: str) -> set[Path]:
    texts = {file: file.read_text(encoding="utf-8", errors="replace") for file in files}
    return {file.parent / found for file, text in texts.items() for found in re.findall(f'"({name})["#]', text)}


def pages(folder: Path) -> set[Path]:
    """The first page, and all of ours that can be reached from it. A user's copy of a page cannot."""
    found, new = set[Path](), unrecorded(folder / "index.html", _PAGE)
    while new:
        found |= new
        linked = _named_in(new, r"(?:index|gallery)(?:-\d+)?\.html") - found
        new = {page for page in linked if _bears(page, _PAGE)}
    data = {file for file in _named_in(found, r"explanations\.json") if _bears(file, rb'\A\[(\]|\n \{\n  "path")')}
    maps = unrecorded(folder / "maps.npz", rb"\APK[\s\S]{28}0\.npy") if data else set()
    return found | data | maps | _named_in(found | data, r"tcpl-pictures/(?:chart-)?\d+\.(?:jpg|png)")


def evidence(folder: Path) -> set[Path]:
    index = unrecorded(folder / "paths.json", rb'\A\{(\}|\n"(source|target)-\d+\.jpg": )')
    index |= unrecorded(folder / "target.json", rb'\A\{"format": \d+, "source_only"')
    features = unrecorded(folder / "source-features.safetensors", rb'\A[\s\S]{8}\{"__metadata__":\{"format"')
    return index | features | _named_in(index, r"(?:source|target)-\d+\.jpg")


def run(folder: Path) -> set[Path]:
    """A config.yaml alone may be a user's copy, so it counts only beside the rest of a run."""
    found = {file for name in _MACHINE_FILES.keys() - {"result.json"} for file in machine_file(folder / name)}
    if not found:
        return found
    found |= unrecorded(folder / "config.yaml", rb"\A" + re.escape(CONFIG_HEADING.encode()))
    for role in ("source", "target"):
        found |= unrecorded(folder / f"tcpl-{role}.csv", rb"\Apath,label\r\n")
    return found | evidence(folder / "evidence") | pages(folder / "report")


def comparison(folder: Path) -> set[Path]:
    if not (found := unrecorded(folder / "results.csv", rb"\Amethod,task,seed,accuracy,class_accuracy,seconds,")):
        return found
    found |= unrecorded(folder / "results.md", rb"\A" + _TABLE_TITLE)
    found |= unrecorded(folder / "results.tex", rb"\A\\begin\{table\}\n\\centering\n\\caption\{" + _TABLE_TITLE)
    return found | unrecorded(folder / "results.png", rb"Matplotlib[\s\S]*pHYs\0\0\x17\x12")  # at 150 dpi


def script_output(cell: Path) -> set[Path]:
    return unrecorded(cell / "output.txt", rb"") if machine_file(cell / "result.json") else set()
