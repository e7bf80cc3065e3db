"""The resume checkpoint, and stopping at a moment when one can be written."""

import pickle
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from tcpl_plugin.runs.folder import RUN_OUTPUT
from tcpl_plugin.utils.errors import TcplError
from tcpl_plugin.utils.files import FullDiskError
from tcpl_plugin.utils.formats import FORMAT, check_format


def save_checkpoint(file: Path, state: dict[str, Any]) -> None:
    try:
        with RUN_OUTPUT.writing(file) as partial, partial.open("wb") as stream:
            torch.save({"format": FORMAT, **state}, stream)
    except (FullDiskError, OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise TcplError(
            f"Could not write {file}; is the disk full? An earlier checkpoint is still whole: "
            f"make room and add --resume. ({error})"
        ) from error


def load_checkpoint(file: Path) -> dict[str, Any]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, KeyError, pickle.UnpicklingError) as error:
        raise TcplError(
            f"{file} is damaged. Restore it from a copy, or delete it and start again with --overwrite."
        ) from error
    check_format(state.get("format") if isinstance(state, dict) else None, file)
    return state


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in the yielded list instead of dying mid-step. A second signal acts at once."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
