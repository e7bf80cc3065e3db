"""The version of all that is stored, and what earlier versions meant."""

from pathlib import Path
from typing import Any

from tcpl_plugin.utils.errors import TcplError

FORMAT = 2

FORMAT_1_DEFAULTS: dict[str, Any] = {
    "labeler": "committee",
    "committee.refreshes": 11,
    "pooled_output": False,
    "text": False,
    "calibrate": False,
    "prototype.per_class": 10,
    "prototype.scale": 2,
    "prototype.pool_sizes": (2, 3),
    "prototype.max_overlap": 1,
    "prototype.guessed_evidence": True,
    "memory.neighbours": 4,
}
"""Where a file of format 1 is silent, it means these."""


def check_format(found: object, file: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise TcplError(f"{file} is damaged, or was not written by tcpl: it has no format version.")
    if found > FORMAT:
        raise TcplError(f"{file} has format {found}, and this version reads up to {FORMAT}. Upgrade tcpl-plugin.")


def format_1_options(head: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in FORMAT_1_DEFAULTS.items() if key.startswith(f"{head}.")}
