"""What a job prints: each line once, from its first rank."""

import io
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from shardtune.errors import RankFault, Stopped, TrainingError, UserError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

# Launchers end every rank as soon as one fails, so the others must outlive the first rank's message.
_SECONDS_FOR_FIRST_RANK = 20
EVENTS_FILE = "SHARDTUNE_EVENTS_FILE"  # the web form sets this variable for the commands that it starts


def launcher_rank() -> int:
    """This process's rank according to its launcher. Known before any process group exists."""
    return int(os.environ.get("RANK", "0"))


def record_event(**event: object) -> None:
    """Append a JSON line to the events file, if there is one. It works before the run has a folder for its status."""
    if path := os.environ.get(EVENTS_FILE):
        with suppress(OSError), open(path, "a") as file:
            file.write(json.dumps(event | {"slurm_id": os.environ.get("SLURM_JOB_ID")}) + "\n")


def say(text: str) -> None:
    """Print on the job's first rank only."""
    if launcher_rank() == 0:
        try:
            print(text, flush=True)
        except OSError:  # Ctrl-C also ends a `tee` that reads us, and the run must still save
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table_console() -> "Console":
    """Prints on the job's first rank only, and takes no text for markup."""
    from rich.console import Console  # which a refusal should not wait for

    console = Console(markup=False, highlight=False, emoji=False, quiet=launcher_rank() > 0)
    if not console.is_terminal:
        console.width = 200  # a log file has no edge to fold a table at
    return console


def number_table(*headings: str) -> "Table":
    """A column of names, and then columns of numbers."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    return table


def warn(text: str, on_any_machine: bool = False) -> None:
    if launcher_rank() == 0 or (on_any_machine and os.environ.get("LOCAL_RANK") == "0"):
        print(f"warning: {text}", file=sys.stderr, flush=True)
        record_event(warning=text)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn our own errors into a message on standard error, once per job, and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Stopped as stop:
        say(str(stop))
        raise SystemExit(stop.status) from None
    except (UserError, TrainingError) as error:
        where = f" on rank {launcher_rank()}" if launcher_rank() else ""
        if where and not isinstance(error, RankFault):
            # A rank still alive after the wait has a fault of its own, such as a file missing on its machine.
            leads_machine = os.environ.get("LOCAL_RANK") == "0"
            time.sleep(_SECONDS_FOR_FIRST_RANK * (1 if leads_machine else 2))
        print(f"error{where}: {error}", file=sys.stderr, flush=True)
        record_event(error=f"error{where}: {error}" if where else str(error))
        raise SystemExit(2 if isinstance(error, UserError) else 1) from None
    if launcher_rank() == 0:
        record_event(succeeded=True)
