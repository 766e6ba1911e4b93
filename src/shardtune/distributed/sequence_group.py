"""The neighbouring ranks that split a micro-batch's tokens under sequence parallelism."""

from datetime import timedelta
from functools import cache, partial

import torch
from torch import Tensor, distributed

from shardtune.distributed.ledger import Ledger
from shardtune.distributed.traffic import Traffic


@cache
def _process_group(size: int, timeout: timedelta) -> distributed.ProcessGroup:
    """Every rank of the job must call this."""
    group: distributed.ProcessGroup = distributed.new_subgroups(size, timeout=timeout)[0]
    return group


class Neighbours:
    """A `SequenceGroup`. Every rank of the job must make one."""

    def __init__(self, size: int, ledger: Ledger, traffic: Traffic, timeout: timedelta) -> None:
        first, self.rank = divmod(distributed.get_rank(), size)
        self.size, self._ledger, self._traffic = size, ledger, traffic
        group = _process_group(size, timeout)
        exchange, total = (
            partial(distributed.all_to_all_single, group=group),
            partial(distributed.all_reduce, group=group),
        )
        ledger.add_group(range(first * size, (first + 1) * size), {"exchange": exchange, "group_sum": total})

    def exchange(self, parts: Tensor) -> Tensor:
        received = torch.empty_like(sent := parts.contiguous())
        with self._traffic.waiting(sent.nbytes):
            self._ledger.call("exchange", received.view(-1), sent.view(-1))
        return received

    def sum(self, tensor: Tensor) -> Tensor:
        with self._traffic.waiting(tensor.nbytes):
            self._ledger.call("group_sum", tensor.view(-1))
        return tensor
