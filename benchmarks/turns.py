"""Trainers that run side by side and take their steps in turn, so that a noisy machine slows all of them alike."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_SCRIPT = str(Path(__file__).with_name("contestant.py"))


@dataclass
class Contestant:
    name: str
    trainer: str  # a function of contestant.py
    settings: dict[str, Any] = field(default_factory=dict)
    use_dora: bool = False
    python: str = sys.executable
    ranks: int = 1
    are_joined: bool = True  # or each rank runs the whole job alone
    threads: int | None = None
    dropout: float = 0.0
    checkout: str | None = None  # of another commit, whose shardtune it runs
    steps: list[dict[str, float]] = field(default_factory=list)


def compete(entries: Sequence[tuple[Contestant, dict[str, Any]]], steps: int, folder: Path) -> None:
    """Fill in each contestant's `steps`, given its task. One that fails is reported, and the others go on."""
    with ExitStack() as stack:
        running = []
        for number, (contestant, task) in enumerate(entries):
            place = folder / f"contestant-{number}"
            with _reporting(contestant, place):
                connections = stack.enter_context(_started(contestant, place))
                _send(connections, task | {"trainer": contestant.trainer, "settings": contestant.settings})
                running.append((contestant, connections, place))
        for step in range(-2, steps):  # all load at once, and then each takes a step that is not timed
            for entry in list(running):
                contestant, connections, place = entry
                running.remove(entry)
                with _reporting(contestant, place):
                    if step > -2:
                        _send(connections, "go")
                    reports = [connection.recv() for connection in connections]
                    contestant.steps += [_of_all_ranks(reports)] if step >= 0 else []
                    running.append(entry)


def _send(connections: Sequence[Connection], message: Any) -> None:
    for connection in connections:
        connection.send(message)


def _of_all_ranks(reports: Sequence[dict[str, float]]) -> dict[str, float]:
    idle = sum(report["idle"] for report in reports) / len(reports)
    return {key: max(report[key] for report in reports) for key in reports[0]} | {"idle": idle}


@contextmanager
def _reporting(contestant: Contestant, place: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        log = place.with_suffix(".log").read_text(errors="replace")[-1500:]
        print(f"{contestant.name} failed ({error!r}):\n{log}", file=sys.stderr)


@contextmanager
def _started(contestant: Contestant, place: Path) -> Iterator[list[Connection]]:
    environment = os.environ | ({"OMP_NUM_THREADS": str(contestant.threads)} if contestant.threads else {})
    script = _SCRIPT
    if contestant.checkout:
        script = str(Path(contestant.checkout, "benchmarks", "contestant.py"))
        environment["PYTHONPATH"] = str(Path(contestant.checkout, "src"))
    ranks: list[dict[str, str]] = [{}] * contestant.ranks
    if contestant.ranks > 1 and contestant.are_joined:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        meeting |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(contestant.ranks))
        ranks = [meeting | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(contestant.ranks)]
    with ExitStack() as stack:
        log = stack.enter_context(place.with_suffix(".log").open("w"))
        server = stack.enter_context(socket.create_server(str(place), family=socket.AF_UNIX))
        stack.callback(place.unlink)
        server.settimeout(120)
        for rank in ranks:
            command = [contestant.python, script, str(place)]
            process = stack.enter_context(subprocess.Popen(command, env=environment | rank, stdout=log, stderr=log))
            stack.callback(_end, process)
        yield [stack.enter_context(Connection(server.accept()[0].detach())) for _ in ranks]


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
