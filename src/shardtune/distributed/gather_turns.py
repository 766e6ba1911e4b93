"""ZeRO-3 for a model whose rows choose its modules: the ranks agree on each gather before they make it.

A weight is gathered from all ranks, so all must take part, also those whose rows do not need it. In each turn, every
rank says which weights it wants next. If all want the same, DeepSpeed gathers them as usual. If not, all serve the
ranks that are furthest behind, and the others ask again. Gradients are reduced in the turns too, as far as all ranks
have them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from shardtune.distributed.cluster import Cluster
from shardtune.distributed.gradient_order import GradientOrder

_DONE = 0


class GatherTurns:
    """`serve(parameter, is_wanted)` gathers one from all ranks, whatever this rank holds of it.

    Gradients are made and reduced inside `computing`.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        gradients: GradientOrder,
        serve: Callable[[Any, bool], None],
        computing: Callable[[], AbstractContextManager[Any]],
        cluster: Cluster,
    ) -> None:
        self._parameters, self._gradients, self._serve, self._cluster = parameters, gradients, serve, cluster
        self._computing = computing
        self._numbers = {parameter: number for number, parameter in enumerate(parameters)}
        self.have_differed = False  # in this pass or an earlier one. It is the same on all ranks.

    def ask(self, wanted: Sequence[nn.Parameter], how: Sequence[int]) -> bool:
        """True if all ranks want the same in the same way, and should gather it now. Otherwise it has been served."""
        numbers = sorted(self._numbers[parameter] for parameter in wanted)
        is_backward = torch._C._current_graph_task_id() != -1
        urgency = 1 + numbers[-1] if is_backward else 2 * len(self._parameters) - numbers[0]
        while True:
            served, are_alike = self._turn(urgency, numbers, hash((*numbers, *how)))
            if are_alike or served == urgency:
                return are_alike

    def finish(self, state: Sequence[int]) -> None:
        """At the end of a pass: serve the others until all have finished. `state` should then be the same on all."""
        while self._turn(_DONE, [], hash(tuple(state)))[0] != _DONE:
            pass

    def _turn(self, urgency: int, numbers: Sequence[int], digest: int) -> tuple[int, bool]:
        digest >>= 1  # so that it can be negated
        own = torch.tensor([urgency, -urgency, digest, -digest, -self._gradients.ready], device=self._cluster.device)
        most, least, high, low, ready = self._cluster.max(own).tolist()
        self._cluster.ledger.check()
        with self._computing():
            self._gradients.reduce_up_to(-ready)
        are_alike = (most, high) == (-least, -low)
        self.have_differed |= not are_alike
        if not are_alike and most != _DONE:
            mine = set(numbers) if urgency == most else set()
            wishes = torch.zeros(len(self._parameters), dtype=torch.uint8)
            wishes[[*mine]] = 1
            union = self._cluster.max(wishes.to(self._cluster.device)).nonzero().flatten().tolist()
            self._cluster.ledger.check()
            for number in union:
                self._serve(self._parameters[number], number in mine)
        return most, are_alike
