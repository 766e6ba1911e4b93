"""Gathering many partitioned weights at once: one collective for all their dtypes, and one copy of each.

DeepSpeed's own makes a collective for each dtype, and loops over the weights times the ranks in Python.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

from shardtune.distributed.buffers import Buffers

_ALIGNMENT = 16  # bytes, so that each shard can be read in its own dtype


class _Gather:
    """It starts at once. DeepSpeed learns of it only when it is handed over."""

    def __init__(self, parameters: Sequence[Any], buffers: Buffers) -> None:
        self.parameters, self._buffers = parameters, buffers
        in_node = all(parameter.ds_secondary_tensor is not None for parameter in parameters)
        group = parameters[0].ds_zero_param_process_group if in_node else parameters[0].ds_process_group
        shards = [one.ds_secondary_tensor if in_node else one.ds_tensor for one in parameters]
        # A lone weight needs no copy, since its shards then stand end to end.
        ends = [*accumulate(shard.nbytes + -shard.nbytes % _ALIGNMENT * (len(shards) > 1) for shard in shards)]
        self._staged = staged = buffers.take(group.size() * ends[-1]).view(group.size(), -1)
        places = zip([0, *ends], shards, strict=False)
        self._parts = [staged[:, start : start + shard.nbytes].view(shard.dtype) for start, shard in places]
        for part, shard in zip(self._parts, shards, strict=True):
            part[group.rank()].copy_(shard.detach(), non_blocking=True)
        if buffers.keeps(staged.nbytes):  # Gloo would gather into a new buffer of its own, and then copy
            sources = zip(staged, torch.distributed.get_process_group_ranks(group), strict=True)
            self._works = [deepspeed.comm.broadcast(row, rank, group, async_op=True) for row, rank in sources]
        else:
            self._works = [deepspeed.comm.all_gather_into_tensor(staged.view(-1), staged[group.rank()], group, True)]

    def arrive(self) -> None:
        while self._works:
            self._works.pop().wait()
        if not self._staged.is_cpu:
            self._staged.record_stream(torch.accelerator.current_stream())

    def hand_over(self) -> None:
        self.arrive()
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            whole = part
            if not part.is_contiguous():
                whole = self._buffers.take(part.nbytes).view(part.dtype).view_as(part).copy_(part)
            parameter.data = whole.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        del self._staged, self._parts


class _Handle:
    """DeepSpeed waits for it once for each weight."""

    def __init__(self, *actions: Callable[[], None]) -> None:
        self._actions = [*actions]

    def wait(self, **_: Any) -> None:
        while self._actions:
            self._actions.pop(0)()


def _ids(parameters: Sequence[Any]) -> list[int]:
    return [parameter.ds_id for parameter in parameters]


class Gathers:
    """In place of DeepSpeed's `all_gather_coalesced`. Every rank must make each call.

    It can fetch one gather ahead, by the last pass of the same kind. DeepSpeed's prefetching counts elements and so
    cuts across layers, which takes twice the memory and more collectives.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._passes = buffers, dict[Hashable, list[Sequence[Any]]]()
        self._expected: list[Sequence[Any]] = []
        self._asked: list[Sequence[Any]] | None = None  # in this pass
        self._ahead: _Gather | None = None

    @contextmanager
    def fetching_ahead(self, kind: Hashable) -> Iterator[None]:
        """No weight may change in here."""
        self._expected, self._asked = self._passes.get(kind, []), []
        try:
            yield
            self._passes[kind] = self._asked
            if self._ahead:
                self._ahead.arrive()
        finally:
            self._asked = self._ahead = None

    def __call__(self, parameters: Sequence[Any], **_: Any) -> _Handle:
        parameters, gather, self._ahead = sorted(parameters, key=lambda one: one.ds_id), self._ahead, None
        if gather and _ids(gather.parameters) != _ids(parameters):
            gather.arrive()
            gather, self._expected = None, []
        gather = gather or _Gather(parameters, self._buffers)
        for parameter in parameters:
            parameter.ds_status = ZeroParamStatus.INFLIGHT
        if self._asked is not None:
            self._asked.append(parameters)
        return _Handle(gather.hand_over, self._fetch_ahead)

    def _fetch_ahead(self) -> None:
        if self._asked is not None and not self._ahead and len(self._asked) < len(self._expected):
            self._ahead = _Gather(self._expected[len(self._asked)], self._buffers)
