"""Shows a progress bar on stderr."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from jax_blockscale.extras import require


def is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress_bar(label: str, nbytes: int, show: bool | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by a number of bytes.

    By default the bar shows if stderr is a terminal and rich is installed.
    """
    if show is None:
        show = is_terminal() and importlib.util.find_spec("rich") is not None
    if not show:
        yield lambda _: None
        return
    rich = require("rich.progress", "a progress bar")
    console = require("rich.console", "a progress bar").Console(stderr=True)
    columns = label, rich.BarColumn(), rich.DownloadColumn(), rich.TimeRemainingColumn(elapsed_when_finished=True)
    with rich.Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=nbytes)
        yield lambda done: bar.advance(task, done)
