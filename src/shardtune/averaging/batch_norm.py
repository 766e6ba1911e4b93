"""BatchNorm's running statistics, which no backend shares between the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from shardtune.distributed.cluster import Cluster


class BatchNorms:
    """The layers that track statistics in training. One in evaluation mode with no trained weight stays frozen."""

    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        self._model, self._cluster = model, cluster
        self._frozen = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and not layer.training and (layer.affine or model.training)
            if not any(parameter.requires_grad for parameter in layer.parameters())
        ]
        self.train()
        self._layers: list[Any] = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and layer.track_running_stats and layer.training
        ]

    def __bool__(self) -> bool:
        return bool(self._layers)

    def train(self) -> None:
        """Put the model into training mode."""
        self._model.train()
        for layer in self._frozen:
            layer.eval()

    def buffers(self) -> dict[str, torch.Tensor]:
        own = {buffer for layer in self._layers for buffer in layer.buffers()}
        return {name: buffer for name, buffer in self._model.named_buffers() if buffer in own}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A forward pass in here leaves no trace in the statistics."""
        # SyncBatchNorm makes a collective call only while it trains, so it must stay in step with the other ranks.
        paused = [layer for layer in self._layers if layer.training and not isinstance(layer, nn.SyncBatchNorm)]
        for layer in paused:
            layer.training = False
        try:
            yield
        finally:
            for layer in paused:
                layer.training = True

    def remember(self) -> Callable[[], None]:
        """Returns what puts the statistics back, for a step that is not taken."""
        saved = [(buffer, buffer.clone()) for layer in self._layers for buffer in layer.buffers()]

        def put_back() -> None:
            for buffer, value in saved:
                buffer.copy_(value)

        return put_back

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes `recomputing`, which runs the whole model in training mode and so may change any of its buffers."""
        saved = [(buffer, buffer.clone()) for buffer in self._model.buffers()] if self else []
        yield
        for buffer, value in saved:
            buffer.copy_(value)

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """As torch's `update_bn`: the plain mean over the batches that run in here, of all ranks. All must enter."""
        self.train()
        momenta = [layer.momentum for layer in self._layers]
        for layer in self._layers:
            layer.num_batches_tracked.zero_()  # so the first batch replaces the statistics; with none, they stay
            layer.momentum = None
        try:
            yield
        finally:
            for layer, momentum in zip(self._layers, momenta, strict=True):
                layer.momentum = momentum
        self.pool(add_counts=True)

    def pool(self, add_counts: bool = False) -> None:
        """Give all ranks the mean of their statistics, by the batches that each has seen. Every rank must call this."""
        if self._cluster.world_size == 1:
            return
        for layer in self._layers:
            seen = layer.num_batches_tracked.double()
            sums = self._cluster.sum(torch.cat([seen[None], seen * layer.running_mean, seen * layer.running_var]))
            if total := int(sums[0]):
                mean, variance = (sums[1:] / total).chunk(2)
                layer.running_mean.copy_(mean)
                layer.running_var.copy_(variance)
                layer.num_batches_tracked.fill_(total if add_counts else -(-total // self._cluster.world_size))
