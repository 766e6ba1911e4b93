"""The key-value store (a `TCPStore`) that a job's launcher keeps for its ranks."""

import os
from datetime import timedelta
from functools import cache
from typing import Any


def job_store() -> Any:
    """None in a single process, and where no store is known to be up.

    torch's launcher, which Accelerate uses, has one from the start. Under others, it comes and goes with the process
    group. A process's threads share the connection, so poll with `check`: a call that waits would block them all.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_PORT" not in os.environ:
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _connect(os.getpid())
    from torch import distributed

    has_joined = distributed.is_initialized() and distributed.get_backend() != "fake"
    return _connect.__wrapped__(os.getpid()) if has_joined else None


@cache
def _connect(pid: int) -> Any:
    """Cached for each process, since looking up host names can take seconds."""
    from torch import distributed

    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(hours=2))
    return distributed.PrefixStore(f"shardtune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
