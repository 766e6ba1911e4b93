"""The folder in which a save is written before it is published, and which ranks write it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from shardtune.console import warn
from shardtune.distributed.cluster import Cluster
from shardtune.output.atomic import SCRATCH, writing

# Of trained weights in fp32. Below that, a file for each rank would cost more than it saves.
SHARDED_FROM = 256 * 2**20


@dataclass
class Staging:
    path: Path
    is_sharded: bool  # every rank writes its own part. Otherwise only the first rank touches the disk.
    own: list[Path] = field(default_factory=list)  # the large files that this rank has written


def is_shared(path: Path, cluster: Cluster) -> bool:
    """Whether all ranks find the very same file there, and not each machine its own copy. Every rank must call this."""
    found = None
    with suppress(OSError):
        found = (status := path.stat()).st_ino, status.st_size, status.st_mtime_ns
    return len({*cluster.gather(found)}) == 1 and found is not None


@contextmanager
def staging(output: Path, trained_bytes: int, cluster: Cluster) -> Iterator[Staging]:
    """It is removed after an error. Its name is new each time, since a network file system's clients cache names."""
    path = output / cluster.broadcast(f"{SCRATCH}{os.urandom(8).hex()}.partial", 0)
    try:
        with cluster.together(), writing(output):
            if cluster.is_first:
                path.mkdir()
        is_large = cluster.world_size > 1 and trained_bytes >= SHARDED_FROM
        is_sharded = is_large and is_shared(path, cluster)
        if is_large and not is_sharded:
            _warn_of_a_lone_writer(output)
        yield Staging(path, is_sharded)
    except BaseException:
        discard(path, cluster)
        raise


@cache
def _warn_of_a_lone_writer(output: Path) -> None:
    warn(f"Not all ranks see the same {output}, so the first one gathers and writes each save alone.")


def discard(path: Path, cluster: Cluster) -> None:
    if cluster.is_first:
        shutil.rmtree(path, ignore_errors=True)
