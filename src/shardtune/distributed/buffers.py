"""Memory for gathered weights."""

import torch
from torch import Tensor

LARGE = 2**20  # bytes


class Buffers:
    """A CPU has no caching allocator, and faulting a new buffer in would take longer than filling it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._kept = device, list[Tensor]()

    def keeps(self, size: int) -> bool:
        return self._device.type == "cpu" and size >= LARGE

    def take(self, size: int) -> Tensor:
        """So many bytes. A buffer is taken again only once no tensor refers to it, not even one that autograd saved."""
        if not self.keeps(size):
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        free = (one for one in self._kept if size <= len(one) < 2 * size and _is_unused(one))
        if (found := min(free, key=len, default=None)) is None:
            with torch.inference_mode(False):
                self._kept.append(found := torch.empty(size, dtype=torch.uint8))
        return found[:size]


def _is_unused(buffer: Tensor) -> bool:
    return torch._C._storage_Use_Count(buffer.untyped_storage()._cdata) <= 2  # the buffer, and the object asked
