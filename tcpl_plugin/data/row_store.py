"""Arrays kept on disk by the digest of an image, in a few files that only grow."""

import math
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from tcpl_plugin.utils.files import cache_file, naming_a_full_disk

DIGEST_BYTES, CHECKSUM_BYTES = 64, 4


class Column(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize + CHECKSUM_BYTES


class RowStore:
    """A file for each column, and an index that lists the digests in the order of the rows.

    A row ends in a CRC-32 of its digest and its bytes, which is checked when the row is first read. So damage to any
    file, or a write that was cut short, shows as a row that is not sound. Only writing takes a lock.
    """

    def __init__(self, key: object, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self._files = {name: cache_file(key, f".tcpl-{name}") for name in [*columns, "index", "lock"]}
        self._widths = {name: column.row_bytes for name, column in columns.items()} | {"index": DIGEST_BYTES}
        self._listed: list[bytes] = []
        self._row_of: dict[bytes, int] = {}
        self._checked: dict[str, dict[str, bytes]] = {name: {} for name in columns}
        self.refresh()

    @property
    def row_bytes(self) -> int:
        return sum(self._widths.values())

    def __contains__(self, digest: str) -> bool:
        return _entry(digest) in self._row_of

    def refresh(self) -> None:
        """Take in the rows that other processes have added."""
        try:
            whole = min(self._files[name].stat().st_size // width for name, width in self._widths.items())
            with self._files["index"].open("rb") as index:
                index.seek(max(0, len(self._listed) - 1) * DIGEST_BYTES)
                if self._listed and (whole < len(self._listed) or index.read(DIGEST_BYTES) != self._listed[-1]):
                    self._forget()
                    index.seek(0)
                for _ in range(whole - len(self._listed)):
                    self._list(index.read(DIGEST_BYTES))
        except FileNotFoundError:
            self._forget()

    def _forget(self) -> None:
        self._listed, self._row_of = [], {}

    def _list(self, entry: bytes) -> None:
        self._row_of[entry] = len(self._listed)
        self._listed.append(entry)

    def read(self, name: str, digests: Sequence[str], pinned: bool = False) -> tuple[Tensor, list[int]]:
        """A column's rows, and the positions of those that are missing or damaged, which hold anything."""
        column, checked, unsound = self.columns[name], self._checked[name], set(range(len(digests)))
        rows = torch.empty(len(digests), *column.shape, dtype=column.dtype, pin_memory=pinned)
        with suppress(FileNotFoundError), self._files[name].open("rb", buffering=0) as stream:
            for position, (digest, row) in enumerate(zip(digests, rows.numpy(), strict=True)):
                if digest in self:
                    stream.seek(self._row_of[_entry(digest)] * column.row_bytes)
                    stream.readinto(row.data)
                    stored = stream.read(CHECKSUM_BYTES)
                    if stored == checked.get(digest) or stored == _checksum(digest, row.data):
                        checked[digest] = stored
                        unsound.remove(position)
        return rows, sorted(unsound)

    def write(self, digests: Sequence[str], rows: Mapping[str, Tensor]) -> None:
        """Add rows, or put them in place of those that these digests have."""
        self._files["lock"].parent.mkdir(parents=True, exist_ok=True)
        with naming_a_full_disk(self._files["index"].parent), FileLock(self._files["lock"]):
            self.refresh()
            with _opened(self._files["index"]) as index:
                index.truncate(len(self._listed) * DIGEST_BYTES)  # to the rows that every column has
                for entry in map(_entry, digests):
                    if entry not in self._row_of:
                        self._list(entry)
                places = [self._row_of[_entry(digest)] for digest in digests]
                for name, column in self.columns.items():
                    with _opened(self._files[name]) as stream:
                        for place, digest, row in zip(places, digests, rows[name].contiguous().numpy(), strict=True):
                            stream.seek(place * column.row_bytes)
                            stream.write(row.tobytes() + _checksum(digest, row.data))
                for place in places:  # last, so that a reader finds only what has been written
                    index.seek(place * DIGEST_BYTES)
                    index.write(self._listed[place])


def _entry(digest: str) -> bytes:
    return digest.encode().ljust(DIGEST_BYTES)


def _checksum(digest: str, row: memoryview) -> bytes:
    return zlib.crc32(row, zlib.crc32(digest.encode())).to_bytes(CHECKSUM_BYTES)


def _opened(file: Path) -> BinaryIO:
    """For writing at any place. No mode of `open` both creates a file and keeps what it holds, except by appending."""
    return open(file, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
