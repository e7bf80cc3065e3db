"""Writing files safely, so that readers see the old one or the whole new one."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tcpl_plugin.errors import TcplError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def digest_of(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def cache_file(key: object, suffix: str) -> Path:
    """Where to keep something that can be made again. `key` is all that it depends on."""
    folder = Path(os.environ.get("TCPL_CACHE") or Path.home() / ".cache" / "tcpl-plugin")
    return folder / (digest_of(key)[:32] + suffix)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes `path`'s place once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
        for row in [header, *rows]
    )
    write_text(path, text.getvalue())


def check_output(file: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Stop, before any work is done, at an output that cannot be written or would destroy an input."""
    if file.is_dir():
        raise TcplError(f"{file} is a folder. Give --out a file's name.")
    if any(source is not None and source.resolve() == file.resolve() for source in inputs):
        raise TcplError(f"{file} is an input of this command, and would be replaced. Choose another --out.")
