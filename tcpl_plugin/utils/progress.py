"""Progress bars on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from tcpl_plugin.utils import ranks

SECONDS_BETWEEN_LOG_LINES = 20

# Shared, so that a bar opened inside another draws below it.
_console = Console(stderr=True)


@contextmanager
def drawing_on(stream: IO[str]) -> Iterator[None]:
    """Keep the bars on this stream, whatever becomes of sys.stderr."""
    before, _console.file = _console._file, stream
    try:
        yield
    finally:
        _console._file = before


def announce(line: str) -> None:
    _console.out(line, highlight=False)


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, note=None)`. Where stderr is a file, the bar is printed now and then instead."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=12),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("left {task.fields[note]}", markup=False),
        console=_console,
        transient=True,
        speed_estimate_period=600,  # long enough to take in the passes between steps
        disable=not _console.is_terminal or ranks.local_rank() > 0,
        redirect_stdout=False,
    )
    task_id = bar.add_task(title, total=total, completed=done, note="")
    task, last_line = bar.tasks[0], time.monotonic()

    def advance(count: int, note: str | None = None) -> None:
        nonlocal last_line
        bar.update(task_id, advance=count, note=task.fields["note"] if note is None else note)
        if bar.disable and ranks.local_rank() == 0 and time.monotonic() - last_line > SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            line = f"{title} {task.completed:.0f}/{total}, {task.time_remaining or 0:.0f} s left {task.fields['note']}"
            announce(line)

    with bar:
        yield advance
