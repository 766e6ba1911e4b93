"""Reducing every trained parameter's gradient in one order, whichever of them a rank's rows have used.

ZeRO fills its buckets in the order in which gradients arrive. Ranks whose rows choose other modules would then add one
parameter's gradient to another's, or wait in collectives of different sizes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from shardtune.errors import UserError
from shardtune.shapes import whole_shape

# Any other autograd function may hide parameters in a backward pass of its own, as reentrant checkpointing does.
_HIDE_NOTHING = ("shardtune.", "deepspeed.runtime.zero.", "bitsandbytes.", "torch.nn.")


class GradientOrder:
    """The order is the reverse of the model's, and so about that of a backward pass. An early gradient waits."""

    def __init__(self, named: Iterable[tuple[str, nn.Parameter]], reduce: Callable[[nn.Parameter], None]) -> None:
        self._names = {parameter: name for name, parameter in named if parameter.requires_grad}
        self._order, self._reduce = [*reversed(self._names)], reduce
        self._positions = {parameter: position for position, parameter in enumerate(self._order)}
        self._is_final: set[Tensor] = set()
        self._is_open, self._is_eager, self.ready, self._reduced = False, False, 0, 0
        for parameter in self._order:
            parameter.register_post_accumulate_grad_hook(self._arrive)

    def begin(self, is_eager: bool, loss: Tensor | None = None) -> None:
        """Before a backward pass. Given its `loss`, nothing waits for the parameters that this does not depend on."""
        used = None if loss is None else _leaves(loss)
        self._is_final = set() if used is None else {parameter for parameter in self._order if parameter not in used}
        self._is_open, self._is_eager, self.ready, self._reduced = True, is_eager, 0, 0

    def _arrive(self, parameter: Any) -> None:
        if not self._is_open:
            return
        if self._positions[parameter] < self._reduced:
            raise UserError(
                f"The gradient of {self._names[parameter]} came twice in one backward pass, and had been sent to the "
                "other ranks. Use checkpointing with use_reentrant=False, or zero_stage 1."
            )
        self._is_final.add(parameter)
        while self.ready < len(self._order) and self._order[self.ready] in self._is_final:
            self.ready += 1
        if self._is_eager:
            self.reduce_up_to(self.ready)

    def close(self) -> None:
        """After the backward pass: no more will arrive."""
        self.ready = len(self._order)

    def reduce_up_to(self, count: int) -> None:
        while self._reduced < count:
            parameter = self._order[self._reduced]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
                if (shape := whole_shape(parameter)) != parameter.shape:  # it is partitioned
                    parameter.grad.data = parameter.new_zeros(shape)
            self._reduced += 1
            self._reduce(parameter)

    def finish(self) -> None:
        self.reduce_up_to(len(self._order))
        self._is_open, self.ready, self._reduced = False, 0, 0


def _leaves(loss: Tensor) -> set[Tensor] | None:
    """The tensors that a backward pass will give a gradient. None if the graph cannot tell."""
    leaves: set[Tensor] = set()
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction) and not node._forward_cls.__module__.startswith(_HIDE_NOTHING):  # type: ignore[attr-defined]
            return None
        if type(node).__name__ == "AccumulateGrad":
            leaves.add(node.variable)
        waiting += (new := {earlier for earlier, _ in node.next_functions if earlier is not None} - seen)
        seen |= new
    return leaves
