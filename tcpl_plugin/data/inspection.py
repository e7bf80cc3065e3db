"""Opening every file of a domain once, so that no bad one is met in the middle of a run."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from tcpl_plugin.data.images import open_image
from tcpl_plugin.files import FullDiskError, cache_file, replacing
from tcpl_plugin.progress import progress_bar

MISSING = "does not exist"
# A set of at least this many images that was found sound is remembered, and not decoded for a check again.
WORTH_REMEMBERING = 256
FILES_AT_A_TIME = 1024


def inspect_files(paths: Sequence[Path]) -> tuple[list[str], dict[Path, str]]:
    """Each file's SHA-256, and what is wrong with those that cannot be used."""
    digests = [_digest(path) for path in paths]
    found_sound = cache_file(sorted(digests), ".checked")
    if found_sound.exists():
        return digests, {}
    faults: dict[Path, str] = {}
    with ThreadPoolExecutor() as pool, progress_bar("checking images", len(paths)) as advance:
        for start in range(0, len(paths), FILES_AT_A_TIME):
            part = paths[start : start + FILES_AT_A_TIME]
            faults |= {path: fault for path, fault in zip(part, pool.map(_fault, part), strict=True) if fault}
            advance(len(part))
    if not faults and len(paths) >= WORTH_REMEMBERING:
        with suppress(OSError, FullDiskError), replacing(found_sound) as partial:
            partial.touch()
    return digests, faults


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except (OSError, ValueError):
        return ""


def _fault(path: Path) -> str | None:
    try:
        open_image(path)
    except FileNotFoundError:
        return MISSING
    except UnidentifiedImageError:
        return "is empty or is not an image"
    except Image.DecompressionBombError:
        return f"has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; shrink it"
    except (OSError, SyntaxError, ValueError) as error:
        return f"cannot be read ({error})"
    return None
