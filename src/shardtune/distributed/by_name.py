"""Between tensors that are laid out like a rank's masters, and whole tensors named after the trained parameters."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardtune.distributed.backend import Backend
from shardtune.distributed.cluster import Cluster
from shardtune.errors import UserError
from shardtune.shapes import whole_shape


class Read(Protocol):
    """Stored tensors by name. Every rank must ask for each."""

    def __call__(self, name: str) -> Tensor: ...

    def part(self, name: str, offset: int, size: int) -> Tensor:
        """So many elements of the flattened tensor."""

    def shape(self, name: str) -> torch.Size: ...


class Spread(NamedTuple):
    """A tensor of which this rank has the flattened `values` from `offset`, and no other rank has those."""

    values: Tensor
    offset: int
    shape: torch.Size
    whole: Callable[[], Tensor]  # every rank must call it


Named = Iterator[tuple[str, Tensor | Spread]]  # a plain tensor is the same on all ranks


class ByName:
    """At most one parameter is whole at a time. Every rank must make each call."""

    def __init__(self, model: nn.Module, backend: Backend, cluster: Cluster) -> None:
        self._backend, self._cluster = backend, cluster
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def spread(self, prefix: str, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Spread]]:
        for parameter, name in self.names.items():
            piece = self._backend.piece(parameter)
            values, offset = piece.of(tensors), piece.offset
            whole = partial(self._whole, parameter, values)
            if not self._cluster.sharding.stage:  # every rank has all of it
                offset = min(len(values), (size := -(-len(values) // self._cluster.world_size)) * self._cluster.rank)
                values = values[offset : offset + size]
            yield f"{prefix}/{name}", Spread(values, offset, whole_shape(parameter), whole)

    def _whole(self, parameter: nn.Parameter, values: Tensor) -> Tensor:
        return self._backend.assemble(parameter, values[None])[0]

    def fill(self, prefix: str, tensors: Sequence[Tensor], read: Read) -> None:
        for parameter, name in self.names.items():
            if (stored := read.shape(key := f"{prefix}/{name}")) != (shape := whole_shape(parameter)):
                raise UserError(f"The checkpoint's {name} has the shape {[*stored]}, and the model's {[*shape]}.")
            piece = self._backend.piece(parameter)
            piece.fill(tensors, read.part(key, piece.offset, piece.size))


def checksum(tensor: torch.Tensor, running: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, running)
