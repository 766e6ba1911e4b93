"""The key-value store that a job's launcher keeps for its ranks."""

import os
from datetime import timedelta
from typing import Any

_PATIENCE = timedelta(hours=2)


def connect_to_store() -> Any:
    """A new connection, for one thread. None in a single process, and where no store is known to be up.

    torch's launcher, which Accelerate uses, has one from the start. Under others, the ranks make one as they join.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_PORT" not in os.environ:
        return None
    from torch import distributed

    has_joined = distributed.is_initialized() and distributed.get_backend() != "fake"
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not has_joined:
        return None
    store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_PATIENCE)
    return distributed.PrefixStore(f"shardtune/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
