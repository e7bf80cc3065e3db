"""The sentence that describes each class to a backbone that reads text."""

import re
from collections.abc import Sequence
from pathlib import Path

from tcpl_plugin.data.columns import Columns
from tcpl_plugin.data.tables import read_csv
from tcpl_plugin.errors import TcplError, bulleted, suggestion

_HEADER = re.compile(r'\s*"?class"?\s*[,;\t]\s*"?text\b', re.IGNORECASE)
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
    added = "" if _HEADER.match(text) else "class,text\n"
    lines, table = read_csv(file, added + text, Columns("class", "text"))
    texts, faults = dict[str, str](), []
    for line, (name, words, *_) in zip(lines, table.rows, strict=True):
        place = f"line {line - bool(added)}: '{name}'"
        if name not in names:
            faults.append(f"{place} is no class of the source.{suggestion(name, names)}")
        elif texts.setdefault(name, words) != words:
            faults.append(f"{place} has another text already.")
    if faults or not any(texts.values()):
        raise TcplError(f"Each row of {file} must be a class, a comma and its text.{bulleted(faults)}")
    return texts
