"""Fonts for users' text in figures, where Matplotlib would draw a box for each letter that its own font lacks."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams

from tcpl_plugin.utils.errors import bulleted

logger = logging.getLogger(__name__)


@cache
def _family_with(letter: str) -> str | None:
    own = font_manager.findfont(font_manager.FontProperties())
    if letter.isspace() or font_manager.get_font(own).get_char_index(ord(letter)):
        return rcParams["font.family"][0]
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        with suppress(OSError, RuntimeError):
            # The last-resort font has every letter, as a box.
            if "Last" not in font.name and font_manager.get_font(font.fname).get_char_index(ord(letter)):
                return font.name
    return None


@cache
def _warn_once(changes: tuple[str, ...]) -> None:
    logger.warning(
        "Matplotlib knows no font for these names, so figures show them as follows. "
        "Install one, such as Noto Sans CJK, and delete Matplotlib's font cache:%s",
        bulleted(changes),
    )


def lettered(texts: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The texts as they can be drawn, and the options to draw them with. Code points stand in for the rest."""
    stand_ins = [text.encode("ascii", "backslashreplace").decode() for text in texts]
    shown = [text if all(map(_family_with, text)) else other for text, other in zip(texts, stand_ins, strict=True)]
    if changes := tuple(f"{text}: {other}" for text, other in zip(texts, shown, strict=True) if text != other):
        _warn_once(changes)
    families = dict.fromkeys(filter(None, map(_family_with, " " + "".join(shown))))
    return shown, {"family": list(families), "parse_math": False}
