"""What the loop asks of a way to spread a model over ranks, and the plain way: one process, or DDP.

In every backend the trained weights, their gradients and the reduction are fp32. Only the frozen weights and the
forward pass use `dtype`, which is what keeps half-precision runs alike across stages.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardtune.engine.cluster import Cluster
from shardtune.model.dtypes import DTYPES
from shardtune.objectives.interface import Objective


class SummedLoss(nn.Module):
    """The objective as a module, so that all it does happens inside the forward call that DDP and ZeRO watch."""

    def __init__(self, model: nn.Module, objective: Objective[Any], cluster: Cluster) -> None:
        super().__init__()
        self.model = model
        self._objective = objective
        self._device_type, self._dtype = cluster.device.type, DTYPES[cluster.dtype]

    def forward(self, *, rows: "Rows") -> Tensor:
        with nullcontext() if self._dtype == torch.float32 else torch.autocast(self._device_type, self._dtype):
            return self._objective.loss(self.model, rows.rows).float()


class Rows:
    """Keeps DDP and DeepSpeed from searching the rows for tensors, and from copying them."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows


class Backend(Protocol):
    """Every rank must make each call."""

    def loss(self, rows: Sequence[Any]) -> Tensor:
        """The summed loss, without a gradient."""

    def accumulate(self, rows: Sequence[Any], weight: float, scale: float, is_last: bool) -> Tensor:
        """Add the gradient of weight x scale x the summed loss, which is returned. Ranks are averaged."""

    def step(self, scale: float) -> float:
        """Unscale, clip and update. Returns the norm before clipping; if that is not finite, nothing was updated."""

    def whole(self, parameter: nn.Parameter) -> Tensor:
        """A copy of a parameter's whole value."""


class PlainBackend:
    def __init__(self, module: SummedLoss, optimizer: torch.optim.Optimizer, max_norm: float, cluster: Cluster) -> None:
        self._module = module
        self._optimizer = optimizer
        self._max_norm = max_norm
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._ddp = None
        if cluster.world_size > 1:
            self._ddp = DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)

    @torch.no_grad()
    def loss(self, rows: Sequence[Any]) -> Tensor:
        loss: Tensor = self._module(rows=Rows(rows))
        return loss

    def accumulate(self, rows: Sequence[Any], weight: float, scale: float, is_last: bool) -> Tensor:
        with nullcontext() if self._ddp is None or is_last else self._ddp.no_sync():
            loss: Tensor = (self._ddp or self._module)(rows=Rows(rows))
            (loss * (weight * scale)).backward()
        return loss.detach()

    def step(self, scale: float) -> float:
        gradients = []
        for parameter in self._trained:
            if parameter.grad is None:  # ZeRO gives an unused parameter a zero gradient, and so decays it
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad if scale == 1 else parameter.grad.div_(scale))
        total = nn.utils.get_total_norm(gradients)
        if math.isfinite(norm := total.item()):
            if self._max_norm:
                nn.utils.clip_grads_with_norm_(self._trained, self._max_norm, total)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def whole(self, parameter: nn.Parameter) -> Tensor:
        return parameter.detach().clone()
