"""Our files in the cache's folder, which may hold a user's own too."""

import re
from pathlib import Path
from tokenize import TokenError

import numpy as np

from tcpl_plugin.utils.files import cache_folder

_OURS_BY_NAME = re.compile(r"\.tcpl-partial-[0-9a-f]{32}\.[\w-]+|[0-9a-f]{32}\.tcpl-\w+")
_KEY = re.compile(r"[0-9a-f]{32}")


def cache_files() -> list[Path]:
    folder = cache_folder()
    return [file for file in sorted(folder.glob("*")) if file.is_file() and not file.is_symlink() and _is_ours(file)]


def clear_cache() -> int:
    """Returns the bytes that were freed."""
    sizes = {file: file.stat().st_size for file in cache_files()}
    for file in sizes:
        file.unlink(missing_ok=True)
    return sum(sizes.values())


def _is_ours(file: Path) -> bool:
    """Other programs name files by a digest too, so those with a common suffix are told by their contents."""
    if _OURS_BY_NAME.fullmatch(file.name):
        return True
    if not _KEY.fullmatch(file.stem):
        return False
    if file.suffix == ".npy":
        return _holds_maps_of_release_0_1(file)
    if file.suffix == ".lock":
        maps = file.with_suffix(".npy")
        return _holds_maps_of_release_0_1(maps) or maps.with_name(f".tcpl-partial-{maps.name}").exists()
    if file.suffix == ".levels":
        with file.open("rb") as stream:
            return bool(re.match(rb'\{(\}\Z|"[0-9a-f]{64}": \[")', stream.read(128)))
    return file.suffix == ".checked" and file.stat().st_size == 0


def _holds_maps_of_release_0_1(file: Path) -> bool:
    """They are fp16 (N, H, W, D), followed by four bytes of checksum."""
    try:
        maps = np.lib.format.open_memmap(file, mode="r")
    except (OSError, ValueError, EOFError, TokenError):
        return False
    return maps.dtype == np.float16 and maps.ndim == 4 and file.stat().st_size == maps.offset + maps.nbytes + 4


def size_in_words(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB"
