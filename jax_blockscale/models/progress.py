"""Shows what a model is busy with, on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


def is_shown(wanted: bool | None) -> bool:
    """Tells whether to show progress: as the user wants, or else if stderr is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty() if wanted is None else wanted


@contextlib.contextmanager
def bar(label: str, total: int | None, show: bool) -> Iterator[Callable[[], None]]:
    """Yields a function that advances a bar by one. On a terminal the bar goes away afterwards."""
    if not show:
        yield lambda: None
        return
    console, columns = Console(stderr=True), (label, progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, transient=console.is_terminal, redirect_stdout=False) as shown:
        task = shown.add_task(label, total=total)
        yield lambda: shown.advance(task)


def spinner(label: str, show: bool) -> contextlib.AbstractContextManager[object]:
    """Shows that work of unknown length goes on."""
    return bar(label, None, show)
