"""The sentence that describes each class to a backbone that reads text."""

import re
from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.data.labels import class_name
from tcpl_plugin.data.tables import read_records, read_text
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion

_SENTENCE = re.compile(r"(an?|the) .*|.*\.", re.IGNORECASE | re.DOTALL)


def class_texts(names: Sequence[str], file: Path | None = None) -> list[str]:
    """A class that the file leaves out, or leaves empty, is described by its own name."""
    given = {} if file is None else _read(file, names)
    texts = [given.get(name) or re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names]
    return [text if _SENTENCE.fullmatch(text) else f"a photo of a {text}." for text in map(_plain, texts)]


def _read(file: Path, names: Sequence[str]) -> dict[str, str]:
    if not file.is_file():
        raise TcplError(f"{file} does not exist. Give --class-names a CSV file of class,text.")
    class_of, titles = {_plain(name): name for name in names}, ["class", "text"]
    texts, faults = dict[str, str](), list[str]()
    for line, cells in read_records(file, read_text(file), lambda cell: _plain(cell) in class_of).items():
        row = dict(zip(titles, map(_plain, cells), strict=False))
        name, words = row.get("class", ""), row.get("text", "")
        if {"class", "text"} <= set(header := [cell.lower() for cell in cells]):
            titles, faults = header, []  # whatever stands above a header is a title or a remark
        elif name not in class_of:
            faults.append(f"line {line}: '{name}' is no class of the source.{suggestion(name, names)}")
        elif any(cells[len(titles) :]):
            faults.append(f"line {line}: it has too many cells. Put quotes around the text.")
        elif texts.setdefault(class_of[name], words) != words:
            faults.append(f"line {line}: '{name}' has another text already.")
    if faults or not any(texts.values()):
        raise TcplError(f"{file} must have rows of class,text, under that header or none.{bulleted(faults)}")
    return texts


def _plain(text: str) -> str:
    return " ".join(class_name(text).split())
