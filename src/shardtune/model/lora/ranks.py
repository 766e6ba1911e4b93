"""The ranks that build a model together. A process that has joined no job, such as an export, is alone on its CPU."""

from dataclasses import dataclass
from typing import Self

import torch
from accelerate import PartialState
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @classmethod
    def current(cls) -> Self:
        # Making Accelerate's state anew would choose a device, and join the other ranks of a launch.
        device = PartialState().device if PartialState._shared_state else torch.device("cpu")
        if distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), device)
        return cls(0, 1, device)

    def broadcast(self, tensor: Tensor | None, shape: tuple[int, ...], source: int) -> Tensor:
        """The source rank's tensor, in fp32 on the device. The others give None. Every rank must call this."""
        tensor = torch.zeros(shape, device=self.device) if tensor is None else tensor.to(self.device)
        tensor = tensor.float().contiguous()
        if self.count > 1:
            distributed.broadcast(tensor, source)
        return tensor
