"""Whether a lock that one machine holds keeps the others out. Lustre's localflock and NFS's nolock do not."""

import errno
import fcntl
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from shardtune.doctor.check import Result, Site

Attempt = Literal["taken", "refused", "unsupported"]
_KINDS = {"flock": fcntl.flock, "lockf": fcntl.lockf}


class Locks:
    name = "locks"
    needs: tuple[str, ...] = ("shared folder",)

    def run(self, site: Site) -> Result:
        cluster, attempts = site.cluster, {}
        for kind in _KINDS:
            path = site.scratch / "files" / "0" / "note"  # which every rank has been seen to read
            with ExitStack() as held:
                first = cluster.broadcast(_try(kind, path, held) if cluster.is_first else None, 0)
                attempts[kind] = cluster.gather(first if cluster.is_first else _try(kind, path, held))
            cluster.gather(None)  # on some file systems, one kind of lock excludes the other
        return judge_locks(attempts, site)


def _try(kind: str, path: Path, held: ExitStack) -> Attempt:
    try:
        _KINDS[kind](held.enter_context(path.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return "refused" if error.errno in (errno.EAGAIN, errno.EACCES) else "unsupported"
    return "taken"


def judge_locks(attempts: dict[str, list[Attempt]], site: Site) -> Result:
    """`attempts` has each rank's, by the kind of lock. Rank 0 tried first."""
    risk = "Nothing keeps a second job from writing to a run's output_dir, so start only one on each."
    for kind, found in attempts.items():
        if lacking := [rank for rank, attempt in enumerate(found) if attempt == "unsupported"]:
            return Result("warning", f"There is no {kind} for {site.name(lacking)}. {risk}", attempts)
        if also := [rank for rank, attempt in enumerate(found) if rank and attempt == "taken"]:
            text = f"Locks do not hold across machines: rank 0 held a {kind}, and so did {site.name(also)}."
            return Result("warning", f"{text} {risk}", attempts)
    if len({*site.hosts}) == 1:
        return Result("ok", "Locks work on this machine. There is no other to try them from.", attempts)
    return Result("ok", "Locks hold across the machines.", attempts)
