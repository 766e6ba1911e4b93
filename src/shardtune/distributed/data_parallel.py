"""Stage 0 on several ranks: whole weights on each, and gradients averaged in buckets while the backward pass runs.

torch's DistributedDataParallel starts collectives that the ledger cannot list, so a failed step could not be left.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shardtune.distributed.cluster import Cluster

_BUCKET_BYTES = 25 * 2**20  # as in torch


def copy_first_rank(module: nn.Module, cluster: Cluster) -> None:
    """Give every rank the first one's weights and buffers."""
    tensors = [tensor.data for tensor in (*module.parameters(), *module.buffers())]
    cluster.require_same([(tensor.shape, tensor.dtype) for tensor in tensors], "models")
    for tensor in tensors:
        dense = tensor.contiguous()
        torch.distributed.broadcast(dense, 0)
        if dense is not tensor and 0 not in tensor.stride():
            tensor.copy_(dense)


class Buckets:
    """Every rank must add the same parameters in the same order."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.clear()

    def clear(self) -> None:
        self._open: list[Tensor] = []
        self._bytes = 0
        self._sent: list[tuple[Any, Tensor, list[Tensor]]] = []

    def add(self, parameter: nn.Parameter) -> None:
        assert parameter.grad is not None
        self._open.append(parameter.grad)
        self._bytes += parameter.grad.nbytes
        if self._bytes >= _BUCKET_BYTES:
            self._send()

    def _send(self) -> None:
        flat = torch.cat([gradient.flatten() for gradient in self._open]).div_(self._cluster.world_size)
        with self._cluster.traffic.waiting(flat.nbytes):
            self._sent.append((self._cluster.ledger.call("sum", flat, async_op=True), flat, self._open))
        self._open, self._bytes = [], 0

    def finish(self) -> None:
        """Leave the average in each gradient."""
        if self._open:
            self._send()
        for work, flat, gradients in self._sent:
            with self._cluster.traffic.waiting():
                work.wait()
            for gradient, part in zip(gradients, flat.split([one.numel() for one in gradients]), strict=True):
                gradient.copy_(part.view(gradient.shape))
        self.clear()
