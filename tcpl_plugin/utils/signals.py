"""Holding back Ctrl-C and SIGTERM until a piece of work is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that comes within the block acts when it ends."""
    with deferred_stop() as received:
        yield
    for number in received:
        signal.raise_signal(number)
