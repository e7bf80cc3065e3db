"""Opening every file of a domain once, so that no bad one is met in the middle of a run."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcpl_plugin.data.decoding import UnreadableImageError, stored_pixels
from tcpl_plugin.data.scaling import Levels, levels_of
from tcpl_plugin.utils.files import FullDiskError, cache_file, replacing
from tcpl_plugin.utils.progress import progress_bar

# A set of at least this many images that was found sound is remembered, and not decoded for a check again.
WORTH_REMEMBERING = 256
FILES_AT_A_TIME = 1024


class Inspection(NamedTuple):
    digests: list[str]
    """Each file's SHA-256."""
    faults: dict[Path, str]
    levels: dict[str, Levels]
    """By digest, for the images that are deeper than 8 bits."""


def inspect_files(paths: Sequence[Path]) -> Inspection:
    digests = [_digest(path) for path in paths]
    found_sound = cache_file(sorted(digests), ".levels")
    with suppress(OSError, ValueError):
        return Inspection(digests, {}, {key: Levels(*row) for key, row in json.loads(found_sound.read_bytes()).items()})
    findings: list[str | Levels | None] = []
    with ThreadPoolExecutor() as pool, progress_bar("checking images", len(paths)) as advance:
        for start in range(0, len(paths), FILES_AT_A_TIME):
            findings += pool.map(_fault_or_levels, part := paths[start : start + FILES_AT_A_TIME])
            advance(len(part))
    faults = {path: found for path, found in zip(paths, findings, strict=True) if isinstance(found, str)}
    levels = {digest: found for digest, found in zip(digests, findings, strict=True) if isinstance(found, Levels)}
    if not faults and len(paths) >= WORTH_REMEMBERING:
        # Predicting must not need a writable home folder.
        with suppress(OSError, FullDiskError), replacing(found_sound) as partial:
            partial.write_text(json.dumps(levels))
    return Inspection(digests, faults, levels)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except (OSError, ValueError):
        return ""


def _fault_or_levels(path: Path) -> str | Levels | None:
    try:
        with stored_pixels(path, draft=True) as pixels:
            return levels_of(pixels) if isinstance(pixels, np.ndarray) else None
    except UnreadableImageError as error:
        return error.fault
