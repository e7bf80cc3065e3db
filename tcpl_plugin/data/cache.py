"""The cache: bytes by the digest of an image, in SQLite files that several processes may share."""

import re
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import FullDiskError, cache_file, cache_folder

SECONDS_TO_WAIT_FOR_A_LOCK = 600
# A feature map spans tens of pages of the default size, and each is read by its own system call.
PAGE_BYTES = 16384
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

_OURS = re.compile(r"(\.tcpl-partial-)?[0-9a-f]{32}\.tcpl-[\w-]+")


class RowStore:
    """A table for each column, so that one is read without the others.

    What is damaged counts as missing. Each call opens the file anew, so a store may be used from any thread, after a
    fork, and after the cache was cleared.

    Args:
        key: all that the rows depend on besides the image, as JSON values. It names the file.
        columns: the names of the values that each image has.
    """

    def __init__(self, key: object, columns: Iterable[str]) -> None:
        self.file = cache_file(key, ".tcpl-sqlite").absolute()
        self._columns = list(columns)

    def present(self, digests: Iterable[str]) -> set[str]:
        """Those of these digests that have a row. No value is read."""
        query = f"SELECT digest FROM {self._columns[0]} WHERE digest = ?"
        return {digest for (digest,) in self._select(query, digests)}

    def read(self, column: str, digests: Iterable[str]) -> dict[str, bytes]:
        """A column's values by digest, less those that are missing or damaged."""
        rows = self._select(f"SELECT digest, value, checksum FROM {column} WHERE digest = ?", digests)
        # SQLite checks its own structure, but not the bytes of a value.
        return {key: value for key, value, stored in rows if type(value) is bytes and stored == _checksum(key, value)}

    def read_or_compute(self, digests: Sequence[str], compute: Callable[[list[int]], Iterable[bytes]]) -> list[bytes]:
        """The values of a store with one column. `compute` is given the positions of those that it lacks."""
        (column,) = self._columns
        values = self.read(column, digests)
        missing = [position for position, digest in enumerate(digests) if digest not in values]
        if missing:
            new = dict(zip((digests[position] for position in missing), compute(missing), strict=True))
            with suppress(TcplError):  # a cache that is full or read-only
                self.write(list(new), {column: list(new.values())})
            values |= new
        return [values[digest] for digest in digests]

    def write(self, digests: Sequence[str], values: Mapping[str, Sequence[bytes]]) -> None:
        """Add or replace these images' rows in every column: all of them, or none."""
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._insert(digests, values)
            except sqlite3.DatabaseError as error:
                # A file that is damaged, or was removed while it was open, is begun again.
                if _code(error) not in _DAMAGED and self.file.exists():
                    raise
                self.file.unlink(missing_ok=True)
                self._insert(digests, values)
        except (sqlite3.DatabaseError, OSError) as error:
            raise (FullDiskError if _code(error) == sqlite3.SQLITE_FULL else TcplError)(
                f"Could not write {self.file} ({error}). Make room on its disk, or set TCPL_CACHE to another folder."
            ) from error

    def _insert(self, digests: Sequence[str], values: Mapping[str, Sequence[bytes]]) -> None:
        with self._transaction("rwc", "IMMEDIATE") as database:
            for name in self._columns:
                database.execute(f"CREATE TABLE IF NOT EXISTS {name} (digest TEXT PRIMARY KEY, checksum, value)")
                rows = ((key, _checksum(key, value), value) for key, value in zip(digests, values[name], strict=True))
                database.executemany(f"REPLACE INTO {name} VALUES (?, ?, ?)", rows)

    def _select(self, query: str, digests: Iterable[str]) -> list[tuple]:
        found: list[tuple] = []
        # "rw" lets a reader undo the write of a process that was killed, and opens a read-only file all the same.
        with suppress(sqlite3.DatabaseError), self._transaction("rw", "DEFERRED") as database:
            for digest in digests:
                found += database.execute(query, (digest,))
        return found

    @contextmanager
    def _transaction(self, mode: str, lock: str) -> Iterator[sqlite3.Connection]:
        address = f"{self.file.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, timeout=SECONDS_TO_WAIT_FOR_A_LOCK, uri=True)) as database, database:
            database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            database.execute(f"BEGIN {lock}")
            yield database


def _code(error: Exception) -> int:
    """SQLite's primary result code."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _checksum(digest: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(digest.encode()))


def cache_files() -> list[Path]:
    files = sorted(cache_folder().glob("*"))
    return [file for file in files if _OURS.fullmatch(file.name) and file.is_file() and not file.is_symlink()]


def clear_cache() -> int:
    """Returns the bytes that were freed."""
    sizes = {file: file.stat().st_size for file in cache_files()}
    for file in sizes:
        file.unlink(missing_ok=True)
    return sum(sizes.values())


def size_in_words(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB"
