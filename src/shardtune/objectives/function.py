"""A plain loss function as an objective, whose rows are the batches of a loader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from shardtune.errors import UserError
from shardtune.objectives.interface import Objective

LossFunction = Callable[[Any, Any], Tensor]


def leaves(value: Any) -> Iterator[Any]:
    """What nested lists, tuples and mappings hold."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


class MeanOverBatch(Objective[Any]):
    """`function(model, batch)` is a mean over the batch, so batches weigh by size: a short one counts for less."""

    def __init__(self, function: LossFunction, device: torch.device) -> None:
        self._function, self._device = function, device

    def loss(self, model: nn.Module, rows: Sequence[Any]) -> Tensor:
        (batch,) = rows
        loss = self._function(model, send_to_device(batch, self._device))
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UserError("The loss function should return the batch's mean loss, as a tensor of one number.")
        return loss.float() * self.length(batch)

    def count(self, rows: Sequence[Any]) -> float:
        return sum(map(self.length, rows))

    def length(self, row: Any) -> int:
        size = next((len(leaf) for leaf in leaves(row) if getattr(leaf, "ndim", 0)), None)
        if size is None:
            raise UserError("A batch holds no tensor to take its size from. Give an Objective, which counts by itself.")
        return size
