"""Showing how many layers are done: a bar on a terminal, and occasional plain lines when the output is a file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from shardtune.console import launcher_rank, say, table_console

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def layer_progress(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each layer. Only the first rank shows anything."""
    console = table_console()
    if launcher_rank() == 0 and console.file.isatty():
        with Progress(what, MofNCompleteColumn(), BarColumn(), TimeElapsedColumn(), console=console) as bar:
            yield partial(bar.advance, bar.add_task("", total=total))
        return
    started = shown = time.monotonic()
    done = 0

    def advance() -> None:
        nonlocal done, shown
        done += 1
        if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            say(f"{what}: {done}/{total} layers after {timedelta(seconds=round(now - started))}")
            shown = now

    yield advance
