"""All ranks see one folder, and what any of them writes or renames in it."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from shardtune.doctor.check import Result, Target
from shardtune.output.atomic import write_atomically

PATIENCE = 65  # seconds. By default, an NFS client may show a folder as it was up to 60 s ago.
_NOTABLE_DELAY = 5


class SharedFolder:
    name = "shared folder"
    needs: tuple[str, ...] = ()

    def run(self, target: Target) -> Result:
        cluster, folder = target.cluster, target.scratch / "files"
        rank, ranks = cluster.rank, cluster.world_size
        # Every rank lists all files, but reads few: a thousand ranks would otherwise open a million.
        elsewhere = next((other for other, host in enumerate(target.hosts) if host != target.hosts[rank]), 0)
        to_read = range(ranks) if cluster.is_first else (0, elsewhere, (rank + 1) % ranks)

        def write() -> None:
            (folder / f"{rank}.partial").mkdir()
            (folder / f"{rank}.partial" / "note").write_text(f"first {rank}")
            (folder / f"{rank}.partial").rename(folder / str(rank))

        def replace() -> None:
            write_atomically(folder / str(rank) / "note", f"second {rank}")

        def sees(word: str) -> bool:
            is_listed = {*os.listdir(folder)} == {*map(str, range(ranks))}
            return is_listed and all(_note(folder, other) == f"{word} {other}" for other in to_read)

        steps: dict[str, Callable[[], object]] = {
            "cannot be written by": lambda: folder.mkdir(parents=True) if cluster.is_first else None,
            "is not the folder of rank 0 for": lambda: _wait_until(folder.is_dir),
            "does not allow writing and renaming a folder to": write,
            "does not show what the other ranks wrote to": lambda: _wait_until(lambda: sees("first")),
            "does not allow replacing a file to": replace,
            "does not show the files that other ranks replaced to": lambda: _wait_until(lambda: sees("second")),
        }
        where, slowest = cluster.broadcast(target.scratch.parent, 0), 0.0
        for trouble, step in steps.items():
            errors, seconds = zip(*cluster.gather(_attempt(step)), strict=True)
            if failed := [other for other, error in enumerate(errors) if error]:
                way = "Give an output_dir on a file system that all machines share, at the same path."
                text = f"{where} {trouble} {target.name(failed)} ({errors[failed[0]]}). {way}"
                return Result("failed", text, {"folder": str(where), "failed_ranks": failed})
            slowest = max(slowest, *seconds)
        text, facts = f"All ranks see each other's files and renames in {where}", {"folder": str(where)}
        if slowest > _NOTABLE_DELAY:
            return Result("warning", f"{text}, but only after up to {slowest:.0f} s.", facts | {"seconds": slowest})
        return Result("ok", f"{text}.", facts | {"seconds": slowest})


def _note(folder: Path, rank: int) -> str:
    return (folder / str(rank) / "note").read_text()


def _attempt(step: Callable[[], object]) -> tuple[str | None, float]:
    """The step's error, if any, and its seconds."""
    started, failure = time.monotonic(), None
    try:
        step()
    except OSError as error:
        failure = str(error)
    return failure, time.monotonic() - started


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if condition():
                return
            trouble = ""
        except OSError as error:
            trouble = f": {error}"
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE:g} s{trouble}")
        time.sleep(0.2)
