"""The one exception that stands for a user's mistake."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

LISTED_AT_MOST = 20
_spellings: ContextVar[dict[str, str] | None] = ContextVar("spellings", default=None)


class TcplError(ValueError):
    """A fault in the user's input. The message names the cause and the fix."""


def flag(name: str) -> str:
    """One of `tcpl train`'s flags, as the command that is running spells it."""
    return (_spellings.get() or {}).get(name, name)


@contextmanager
def flags_spelt(spellings: dict[str, str]) -> Iterator[None]:
    token = _spellings.set(spellings)
    try:
        yield
    finally:
        _spellings.reset(token)


def diverged(what: str) -> TcplError:
    return TcplError(
        f"{what}. The last good checkpoint, if any, is kept. "
        f"Train again with a lower {flag('--optimizer.lr')}, or with --precision fp32."
    )


def damaged(file: object) -> TcplError:
    return TcplError(f"{file} is missing or damaged. Restore it from a copy of the run.")


def suggestion(word: str, known: Iterable[str], closeness: float = 0.5) -> str:
    """A sentence offering the known word nearest to a mistyped one, or nothing."""
    spelling_of = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(word.casefold(), spelling_of, n=1, cutoff=closeness)
    return f" Did you mean '{spelling_of[nearest[0]]}'?" if nearest else ""


def bulleted(lines: Sequence[str]) -> str:
    """Faults of one kind, listed together so that one attempt can fix them all."""
    shown = [f"\n  {line}" for line in lines[:LISTED_AT_MOST]]
    if len(lines) > LISTED_AT_MOST:
        shown.append(f"\n  ... and {len(lines) - LISTED_AT_MOST} more")
    return "".join(shown)
