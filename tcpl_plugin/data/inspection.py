"""Opening every file of a domain once, so that no bad one is met in the middle of a run."""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcpl_plugin.data.cache import RowStore
from tcpl_plugin.data.decoding import UnreadableImageError, stored_pixels
from tcpl_plugin.data.scaling import Levels, levels_of
from tcpl_plugin.utils import ranks
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.progress import progress_bar

# Part of the key of what is remembered: raise it when a check or the measuring of levels changes.
CHECKS_VERSION = 2
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")
_RENAME = "has a line break or another control character in its path, so no list could name it; rename it"


class Inspection(NamedTuple):
    digests: list[str]
    """Each file's SHA-256."""
    faults: dict[Path, str]
    levels: dict[str, Levels]
    """By digest, for the images that are deeper than 8 bits."""


def inspect_files(paths: Sequence[Path], plain: bool = False) -> Inspection:
    """An image that was found sound is remembered in the cache by its digest, and not decoded for a check again."""
    title = "plainly read images" if plain else "sound images"
    digests = [file_digest(path) for path in paths]
    store = RowStore([title, CHECKS_VERSION], ["levels"])
    known = {digest: json.loads(value) for digest, value in store.read("levels", digests).items()}
    new = {path: digest for path, digest in zip(paths, digests, strict=True) if digest not in known}
    faults, sound = {}, {}
    with ThreadPoolExecutor(ranks.cores()) as pool, progress_bar("checking images", len(new)) as advance:
        for path, found in zip(new, pool.map(partial(_fault_or_levels, plain=plain), new), strict=True):
            if isinstance(found, str):
                faults[path] = found
            else:
                sound[new[path]] = found
            advance(1)
    faults |= {path: _RENAME for path in paths if _CONTROL_CHARACTER.search(str(path))}
    if sound:
        with suppress(TcplError):  # predicting must not need a writable home folder
            store.write(list(sound), {"levels": [json.dumps(found).encode() for found in sound.values()]})
    return Inspection(digests, faults, {digest: Levels(*found) for digest, found in (known | sound).items() if found})


def file_digest(path: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except (OSError, ValueError):
        return ""


def _fault_or_levels(path: Path, plain: bool) -> str | Levels | None:
    try:
        with stored_pixels(path, draft=True, plain=plain) as pixels:
            return levels_of(pixels) if isinstance(pixels, np.ndarray) else None
    except UnreadableImageError as error:
        return error.fault
