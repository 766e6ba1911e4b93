"""DeepSpeed's collectives, as the cluster's own: listed for a recovery, and metered."""

from functools import partial
from typing import Any

import deepspeed
from torch import Tensor

from shardtune.distributed.cluster import Cluster
from shardtune.distributed.traffic import Traffic

# DeepSpeed's collectives, with the argument that holds the whole tensor, or all its parts.
_COLLECTIVES = {
    "all_reduce": 0,
    "all_reduce_coalesced": 0,
    "reduce": 0,
    "broadcast": 0,
    "all_gather": 0,
    "all_gather_base": 0,
    "all_gather_into_tensor": 0,
    "reduce_scatter": 1,
    "reduce_scatter_tensor": 1,
}


class _MeteredWork:
    def __init__(self, work: Any, traffic: Traffic) -> None:
        self._work, self._traffic = work, traffic

    def wait(self) -> Any:
        with self._traffic.waiting():
            return self._work.wait()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def route(cluster: Cluster) -> None:
    """Send DeepSpeed's collectives through the cluster's ledger, which lets all ranks leave a step that failed on one.

    A process has one DeepSpeed backend but may have several clusters, so each pass checks whose ledger it uses.
    """
    backend, groups, ledger = deepspeed.comm.comm.cdb, deepspeed.utils.groups, cluster.ledger
    known = deepspeed.comm.get_world_group(), groups._WORLD_GROUP, groups._ZERO_PARAM_INTRA_PARALLEL_GROUP
    ledger.constants = [*known, *deepspeed.comm.ReduceOp]  # DeepSpeed creates its groups on first use
    if getattr(backend, "shardtune_ledger", None) is ledger:
        return

    def metered(name: str, *arguments: Any, **keywords: Any) -> Any:
        tensors = [*arguments, *keywords.values()][_COLLECTIVES[name]]
        with cluster.traffic.waiting(sum(t.nbytes for t in ([tensors] if isinstance(tensors, Tensor) else tensors))):
            work = ledger.call(name, *arguments, **keywords)
        return work and _MeteredWork(work, cluster.traffic)

    backend.shardtune_ledger = ledger
    for name in _COLLECTIVES:
        ledger.operations[name] = partial(getattr(type(backend), name), backend)
        setattr(backend, name, partial(metered if cluster.traffic.is_enabled else ledger.call, name))
