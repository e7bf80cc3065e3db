"""The sentence that describes each class to a backbone that reads text."""

import re
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path

from tcpl_plugin.data.tables import SEPARATORS, read_records
from tcpl_plugin.utils.errors import TcplError, bulleted, suggestion

_TITLES = ["class", "text"]
_SENTENCE = re.compile(r"(an?|the) .*|.*\.", re.IGNORECASE | re.DOTALL)


def class_texts(names: Sequence[str], file: Path | None = None) -> list[str]:
    """A class that the file leaves out, or leaves empty, is described by its own name."""
    given = {} if file is None else _read(file, names)
    texts = [given.get(name) or _in_words(name) for name in names]
    return [text if _SENTENCE.fullmatch(text) else f"a photo of a {text}." for text in texts]


def _in_words(name: str) -> str:
    return " ".join(re.sub(r"[_-]|(?<=[a-z])(?=[A-Z])", " ", name).lower().split())


def _read(file: Path, names: Sequence[str]) -> dict[str, str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise TcplError(
            f"Could not read {file}. Give --class-names a UTF-8 CSV file of class,text. ({error})"
        ) from error
    class_of = {_plain(name): name for name in names}
    rows = read_records(file, text, max(SEPARATORS, key=lambda delimiter: _fit(text, delimiter, class_of)))
    titles, texts, faults = _TITLES, dict[str, str](), []
    for at, row in enumerate(rows):
        if set(cells := [cell.lower() for cell in row.cells]) >= set(_TITLES):
            titles, rows = cells, rows[at + 1 :]  # whatever stands above a header is a title or a remark
            break
    for row in rows:
        named = dict(zip(titles, map(_plain, row.cells), strict=False))
        name, words = named.get("class", ""), named.get("text", "")
        if name not in class_of:
            faults.append(f"line {row.line}: '{name}' is no class of the source.{suggestion(name, names)}")
        elif any(row.cells[len(titles) :]):
            faults.append(f"line {row.line}: it has too many cells. Put quotes around the text.")
        elif texts.setdefault(class_of[name], words) != words:
            faults.append(f"line {row.line}: '{name}' has another text already.")
    if faults or not any(texts.values()):
        raise TcplError(f"{file} must have rows of class,text, under that header or none.{bulleted(faults)}")
    return texts


def _plain(text: str) -> str:
    """macOS spells accents in folders' names otherwise than a keyboard does."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _fit(text: str, delimiter: str, classes: Container[str]) -> int:
    """How many cells that a delimiter cuts out are classes."""
    return sum(_plain(cell).strip('"') in classes for line in text.splitlines() for cell in line.split(delimiter))
