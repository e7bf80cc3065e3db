"""The one exception that stands for a user's mistake."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

LISTED_AT_MOST = 20


class TcplError(ValueError):
    """A fault in the user's input. The message names the cause and the mend."""


def suggestion(word: str, known: Iterable[str], closeness: float = 0.5) -> str:
    """A sentence offering the known word nearest to a mistyped one, or nothing."""
    spelling_of = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(word.casefold(), spelling_of, n=1, cutoff=closeness)
    return f" Did you mean '{spelling_of[nearest[0]]}'?" if nearest else ""


def bulleted(lines: Sequence[str]) -> str:
    """Faults of one kind, listed together so that one attempt can mend them all."""
    shown = [f"\n  {line}" for line in lines[:LISTED_AT_MOST]]
    if len(lines) > LISTED_AT_MOST:
        shown.append(f"\n  ... and {len(lines) - LISTED_AT_MOST} more")
    return "".join(shown)
