"""Gathering many partitioned weights at once: one collective for all their dtypes, and one copy of each.

DeepSpeed's own makes a collective for each dtype, and loops over the weights times the ranks in Python.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from shardtune.distributed.buffers import Buffers

_ALIGNMENT = 16  # bytes, so that each shard can be read in its own dtype


class Gather:
    """In place of DeepSpeed's handle. Either all the weights have a second copy within the node, or none has."""

    def __init__(self, parameters: Sequence[Any], *, buffers: Buffers, **_: Any) -> None:
        self._parameters, self._buffers = sorted(parameters, key=lambda parameter: parameter.ds_id), buffers
        in_node = (first := self._parameters[0]).ds_secondary_tensor is not None
        group = first.ds_zero_param_process_group if in_node else first.ds_process_group
        shards = [one.ds_secondary_tensor if in_node else one.ds_tensor for one in self._parameters]
        # A lone weight needs no copy, since its shards then stand end to end.
        ends = [*accumulate(shard.nbytes + -shard.nbytes % _ALIGNMENT * (len(shards) > 1) for shard in shards)]
        self._staged = staged = buffers.take(group.size() * ends[-1]).view(group.size(), -1)
        self._parts = [
            staged[:, start : start + shard.nbytes].view(shard.dtype)
            for start, shard in zip([0, *ends], shards, strict=False)
        ]
        for parameter, part, shard in zip(self._parameters, self._parts, shards, strict=True):
            part[group.rank()].copy_(shard.detach(), non_blocking=True)
            parameter.ds_status = ZeroParamStatus.INFLIGHT
        if buffers.keeps(staged.nbytes):  # Gloo would gather into a new buffer of its own, and then copy
            sources = zip(staged, torch.distributed.get_process_group_ranks(group), strict=True)
            self._works = [deepspeed.comm.broadcast(row, rank, group, async_op=True) for row, rank in sources]
        else:
            self._works = [deepspeed.comm.all_gather_into_tensor(staged.view(-1), staged[group.rank()], group, True)]

    def wait(self, **_: Any) -> None:
        """DeepSpeed calls this once for each weight."""
        if not self._works:
            return
        for work in self._works:
            work.wait()
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            whole = part
            if not part.is_contiguous():
                whole = self._buffers.take(part.nbytes).view(part.dtype).view_as(part).copy_(part)
            parameter.data = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        if not self._staged.is_cpu:
            self._staged.record_stream(torch.accelerator.current_stream())
        self._works.clear()
        del self._staged, self._parts
