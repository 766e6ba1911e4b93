"""Work that one rank does for the others, also before they have joined.

Nothing here is a collective: the first rank to come does the work, and none waits for a rank that has not come. In a
single process, and where the launcher keeps no store, each process does its own.
"""

import hashlib
import json
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from shardtune.errors import UserError
from shardtune.job.store import job_store

T = TypeVar("T")

_LONGEST_PAUSE = 1.0  # seconds between polls of the store, which thousands of ranks share
_answers: dict[str, Any] = {}
_failures = Counter[str]()  # a failure is not kept: the next call tries again


def once_a_job(key: object, compute: Callable[[], T]) -> T:
    """What `compute` gives on the first rank that comes with this key. Both must survive JSON.

    The answer holds until the launcher ends, so `key` must name all that decides it. A `UserError` is raised on every
    rank that asks. After any other error, each computes for itself. `compute` must make no collective call.
    """
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    if name not in _answers:
        if (store := job_store()) is None:
            return compute()
        try:
            _answers[name] = _shared(store, f"once/{name}/{_failures[name]}", compute)
        except BaseException:
            _failures[name] += 1
            raise
    answer: T = _answers[name]
    return answer


def _shared(store: Any, name: str, compute: Callable[[], T]) -> Any:
    outcome: dict[str, Any] = {}
    if store.add(f"{name}/claims", 1) == 1:
        try:
            outcome["answer"] = compute()
            return outcome["answer"]
        except UserError as error:
            outcome["refusal"] = str(error)
            raise
        finally:
            store.set(name, zlib.compress(json.dumps(outcome).encode()))  # a value may have 8 MB
    pause = 0.005
    while not store.check([name]):  # the store's own wait has a time limit, and ignores signals
        time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))
    outcome = json.loads(zlib.decompress(store.get(name)))
    if "refusal" in outcome:
        raise UserError(outcome["refusal"])
    return outcome["answer"] if outcome else compute()


def once_for_files(key: object, paths: Iterable[str], compute: Callable[[], T]) -> T:
    """For what follows from the files' content. It is computed again once they change, or where they are others."""
    try:
        found = [(os.path.abspath(path), os.stat(path)) for path in paths]
    except OSError:
        return compute()  # which will raise the proper error
    stamps = [(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found]
    return once_a_job([key, stamps], compute)


def once_a_folder(folder: Path, key: object, fill: Callable[[], T]) -> T:
    """Have one rank fill a cache, whether the machines share it or each has its own. Gives that rank's answer.

    `fill` must be cheap where its work is done. Callers must still cope with a cache that lacks it.
    """
    inode, fill = None, cache(fill)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        inode = folder.stat().st_ino
    place = [key, os.path.abspath(folder), inode]
    answer = once_a_job(place, fill)
    # A shared folder has one inode everywhere, but so may the folders of disks that were made from one image.
    once_a_job([*place, socket.gethostname()], fill)
    return answer
