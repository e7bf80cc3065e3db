"""Writing files whole, so that readers see the old one or the new one. `outputs` decides which may be written."""

import csv
import errno
import hashlib
import io
import json
import os
import signal
import threading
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


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in the yielded list instead of dying mid-step. A second signal acts at once."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that comes within the block acts when it ends."""
    with deferred_stop() as received:
        yield
    for number in received:
        signal.raise_signal(number)
