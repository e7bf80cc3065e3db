"""Writing files whole, so that readers see the old one or the new one. `outputs` decides which may be written."""

import csv
import errno
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tcpl_plugin.utils.errors import TcplError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel reads UTF-8 in the system's own encoding."""


class FullDiskError(TcplError):
    """There is no room for a file."""


def digest_of(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("TCPL_CACHE") or Path.home() / ".cache" / "tcpl-plugin")


def cache_file(key: object, suffix: str) -> Path:
    """Where to keep something that can be made again. `key` is all that it depends on."""
    return cache_folder() / (digest_of(key)[:32] + suffix)


@contextmanager
def naming_a_full_disk(file: Path | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        name = file or error.filename or "a file"
        raise FullDiskError(f"Could not write {name}: the disk is full. Make room, and try again.") from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes `path`'s place once the block has succeeded."""
    partial = path.with_name(f".tcpl-partial-{path.name}")
    with naming_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                with partial.open("rb+") as written:
                    os.fsync(written.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    text.write(BYTE_ORDER_MARK)
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
        for row in [header, *rows]
    )
    return text.getvalue()
