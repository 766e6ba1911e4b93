"""Between tensors that are laid out like a rank's masters, and whole tensors named after the trained parameters."""

import zlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from shardtune.distributed.backend import Backend
from shardtune.errors import UserError
from shardtune.shapes import whole_shape

Read = Callable[[str], Tensor]  # a stored tensor by its name; every rank must ask for it
Named = Iterator[tuple[str, Tensor]]


class ByName:
    """One parameter is whole at a time. Every rank must make each call."""

    def __init__(self, model: nn.Module, backend: Backend) -> None:
        self._backend = backend
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def whole(self, prefix: str, tensors: Sequence[Tensor]) -> Named:
        for parameter, name in self.names.items():
            pieces = self._backend.piece(parameter).of(tensors)[None]
            yield f"{prefix}/{name}", self._backend.assemble(parameter, pieces)[0]

    def fill(self, prefix: str, tensors: Sequence[Tensor], read: Read) -> None:
        for parameter, name in self.names.items():
            value, shape = read(f"{prefix}/{name}"), whole_shape(parameter)
            if value.shape != shape:
                raise UserError(f"The checkpoint's {name} has the shape {[*value.shape]}, and the model's {[*shape]}.")
            self._backend.piece(parameter).fill(tensors, value)


def checksum(tensor: torch.Tensor, running: int = 0) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, running)
