"""Whether a lock that one machine holds keeps the others out. Lustre's localflock and NFS's nolock do not."""

from contextlib import ExitStack, suppress

from shardtune.doctor.check import Result, Target
from shardtune.output.lock import Attempt, try_lock


class Locks:
    name = "locks"
    needs: tuple[str, ...] = ("shared folder",)

    def run(self, target: Target) -> Result:
        cluster, path = (
            target.cluster,
            target.scratch / "files" / "0" / "note",
        )  # the shared folder check has written it
        with ExitStack() as held:

            def attempt() -> Attempt:
                with suppress(OSError):
                    return try_lock(held.enter_context(path.open("r+")).fileno())
                return "unsupported"

            first = cluster.broadcast(attempt() if cluster.is_first else None, 0)
            return judge_locks(cluster.gather(first if cluster.is_first else attempt()), target)


def judge_locks(attempts: list[Attempt], target: Target) -> Result:
    """`attempts` has each rank's. Rank 0 tried first."""
    risk = "Nothing keeps a second job from writing to a run's output_dir, so start only one on each."
    facts = {"flock": attempts}
    if lacking := [rank for rank, attempt in enumerate(attempts) if attempt == "unsupported"]:
        return Result("warning", f"There is no flock for {target.name(lacking)}. {risk}", facts)
    if also := [rank for rank, attempt in enumerate(attempts) if rank and attempt == "taken"]:
        text = f"Locks do not hold across machines: rank 0 held a flock, and so did {target.name(also)}."
        return Result("warning", f"{text} {risk}", facts)
    if len({*target.hosts}) == 1:
        return Result("ok", "Locks work on this machine. There is no other to try them from.", facts)
    return Result("ok", "Locks hold across the machines.", facts)
