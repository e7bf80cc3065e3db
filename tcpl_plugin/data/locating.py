"""Finding the files that a list's rows name."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from tcpl_plugin.data.decoding import IMAGE_SUFFIXES
from tcpl_plugin.data.folders import list_folder
from tcpl_plugin.data.tables import NOT_UTF8
from tcpl_plugin.utils.errors import TcplError

# Label Studio exports the address that it serves a file at. It renames an upload, and keeps none of its folders.
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=(.+)")
_UPLOAD = re.compile(r".*/upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")


def locate(file: Path, paths: list[PurePosixPath], root: Path | None) -> list[Path]:
    """From the list's folder or the folder above it, or under `root` if most are not there."""
    paths = [PurePosixPath(unquote(local[1])) if (local := _LOCAL_FILE.fullmatch(str(p))) else p for p in paths]
    folder, sample, finder = Path(os.path.abspath(file)).parent, paths[:: max(1, len(paths) // 100)], _Finder()
    found = {base: sum(bool(finder.find(base / path)) for path in sample) for base in (folder, folder.parent)}
    base = max(found, key=found.__getitem__)
    # One root serves both domains, whose files often have the same names: a list that is right must not follow it.
    if root is not None and 2 * found[base] <= len(sample):
        return [finder.under(root, path) for path in paths]
    return [finder.find(base / path) or base / path for path in paths]


class _Finder:
    """A name may lack its extension, or spell its accents otherwise than the file system does."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._uploads: dict[str, list[Path]] = defaultdict(list)

    def find(self, path: Path) -> Path | None:
        if os.path.isfile(path):
            return path
        files = [file for file in self._called(path) if file.is_file()]
        if len(files) > 1:
            raise TcplError(f"{path} may be {' or '.join(sorted(file.name for file in files))}. Give its extension.")
        return files[0] if files else None

    def under(self, root: Path, path: PurePosixPath) -> Path:
        """The longest tail of `path` that is a file under `root`."""
        parts = [part for part in path.parts if part.strip("/")]
        tails = (self.find(root.joinpath(*parts[start:])) for start in range(len(parts)))
        return next(filter(None, tails), None) or self._uploaded(root, path) or root.joinpath(*parts)

    def _uploaded(self, root: Path, path: PurePosixPath) -> Path | None:
        if not (upload := _UPLOAD.fullmatch(unquote(str(path)))) or not root.is_dir():
            return None
        if not self._uploads:
            for file in list_folder(root)[0]:
                self._uploads[re.sub(r"[^-\w.]", "", file.name.replace(" ", "_"))].append(file)
        if len(files := self._uploads[upload[1]]) > 1:
            raise TcplError(
                f"{path} may be {files[0]} or {files[1]}. Give --data-root a folder that has only one of them, or "
                "Label Studio's own folder of uploads."
            )
        return files[0] if files else None

    def _called(self, path: Path) -> list[Path]:
        if path.parent not in self._listings:
            is_there = path.parent == path or os.path.isdir(path.parent)
            listing = defaultdict(list)
            for folder in [path.parent] if is_there else self._called(path.parent):
                with suppress(OSError):
                    for entry in folder.iterdir():
                        for name in {entry.name, entry.stem if entry.suffix.lower() in IMAGE_SUFFIXES else entry.name}:
                            listing[_spelling(name)].append(entry)
            self._listings[path.parent] = listing
        return self._listings[path.parent].get(_spelling(path.name), [])


def _spelling(name: str) -> str:
    """A browser or a spreadsheet saves a byte that is not UTF-8 as the replacement character."""
    return NOT_UTF8.sub("\ufffd", unicodedata.normalize("NFC", name))
