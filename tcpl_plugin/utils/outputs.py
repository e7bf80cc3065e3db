"""The rule for all writing: a command replaces or removes only what it can show it wrote, and never an input.

Each folder that is written to gets a hidden manifest, with a line for each write: the file's name, the command, and the
digests that the file may have. A line is added before the file appears, so a kill at any moment leaves it true.
"""

import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from tcpl_plugin.utils.errors import TcplError, flag
from tcpl_plugin.utils.files import csv_text, naming_a_full_disk, replacing

RECORD = ".tcpl-written"
ANY_CONTENT = "*"
# Where pages keep their pictures. What lies there is never taken for data.
PAGE_PICTURES = "tcpl-pictures"


class Entry(NamedTuple):
    name: str
    command: str
    digests: list[str]


def recorded(folder: Path) -> dict[str, Entry]:
    """The last entry of each name."""
    entries = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in (folder / RECORD).read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a full disk cut short
                entry = Entry(*json.loads(line))
                entries[entry.name] = entry
    return entries


def _line(entry: Entry) -> bytes:
    return b"\n" + json.dumps(entry).encode()


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def _identity(file: Path) -> tuple[int, int]:
    """The same through any link, and in any spelling."""
    status = file.stat()
    return status.st_dev, status.st_ino


@dataclass(frozen=True)
class Output:
    """What one command writes. Every method keeps the rule; `check` only lets a command refuse before its work."""

    command: str
    inputs: Collection[Path | None] = ()

    def check(self, *files: Path) -> None:
        entries = cache(recorded)
        for file in filter(os.path.lexists, files):
            self.check_place(file)
            fault = self._fault(file, entries(file.parent).get(file.name))
            if fault:
                raise TcplError(f"{file} would be replaced, but {fault}. Move it, or choose another {flag('--out')}.")

    def check_place(self, file: Path) -> None:
        if file.is_dir():
            raise TcplError(f"{file} is a folder, where a file is to be written. Choose another {flag('--out')}.")
        if file.exists() and _identity(file) in self._input_identities:
            raise TcplError(
                f"{file} is an input of this command or of its run, and would be replaced. "
                f"Choose another {flag('--out')}."
            )

    def may_replace(self, file: Path) -> bool:
        return self._fault(file, recorded(file.parent).get(file.name)) is None

    def files_in(self, *folders: Path) -> list[Path]:
        """What this command wrote directly in these folders, whether or not it has been changed since."""
        files = [f / name for f in folders for name, entry in recorded(f).items() if entry.command == self.command]
        return [file for file in dict.fromkeys(files) if file.parent in folders and file.is_file()]

    def claim(self, file: Path) -> None:
        """Put a file on the manifest, whatever it holds or comes to hold."""
        self._note(file, ANY_CONTENT)

    def clear(self, *folders: Path, keep: Collection[Path] = ()) -> None:
        """Remove this command's files, or none if one must stay. Folders after the first go too, once empty."""
        files = [file for file in self.files_in(*folders) if file not in keep]
        self.check(*files)
        for file in files:
            file.unlink()
        for folder in reversed(folders):
            entries = recorded(folder)
            if entries:
                left = [entry for name, entry in entries.items() if (folder / name).exists()]
                with replacing(folder / RECORD) as partial:
                    partial.write_bytes(b"".join(map(_line, left)))
                if not left:
                    (folder / RECORD).unlink()
            if folder != folders[0]:
                with suppress(OSError):
                    folder.rmdir()

    @contextmanager
    def writing(self, file: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a temporary path that takes `file`'s place once the block has succeeded."""
        with replacing(file, durable) as partial:
            yield partial
            self.check(file)
            self._note(file, _digest(partial), *([_digest(file)] if file.exists() else []))

    @contextmanager
    def growing(self, file: Path) -> Iterator[None]:
        """For a file that is written in place, such as a log."""
        self.check(file)
        self.claim(file)
        try:
            yield
        finally:
            self._note(file, *([_digest(file)] if file.exists() else []))

    def write_bytes(self, file: Path, content: bytes, durable: bool = False) -> None:
        """A file that holds these very bytes is left as it is, whoever wrote it."""
        if not (file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content):
            with self.writing(file, durable) as partial:
                partial.write_bytes(content)

    def write_text(self, file: Path, text: str) -> None:
        self.write_bytes(file, text.encode(errors="backslashreplace"), durable=True)

    def write_list(self, file: Path, text: str) -> None:
        """A file's name that is not UTF-8 keeps its own bytes, so that it still names the file."""
        self.write_bytes(file, text.encode(errors=sys.getfilesystemencodeerrors()), durable=True)

    def write_csv(self, file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.write_list(file, csv_text(header, rows))

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self.inputs if path is not None and path.exists()}

    def _fault(self, file: Path, entry: Entry | None) -> str | None:
        if file.is_symlink():
            return "it is a link"
        if not file.exists():
            return None
        if entry is None or entry.command != self.command:
            return "nothing shows that this command wrote it"
        is_as_written = ANY_CONTENT in entry.digests or _digest(file) in entry.digests
        return None if is_as_written else "it has been changed since"

    def _note(self, file: Path, *digests: str) -> None:
        with naming_a_full_disk(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            with (file.parent / RECORD).open("ab") as record:
                record.write(_line(Entry(file.name, self.command, list(digests))))
