"""Our files in the cache's folder, which may hold a user's own too."""

import re
from pathlib import Path

from tcpl_plugin.utils.files import cache_folder

_OURS = re.compile(r"(\.tcpl-partial-)?[0-9a-f]{32}\.tcpl-[\w-]+")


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
