"""The adapters of several layers that read one input, computed as one adapter on their joined output.

Their A matrices are stacked, and their B matrices are the blocks of a matrix that is otherwise zero.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtune.model.dtypes import cast
from shardtune.model.fast.products import linear
from shardtune.model.lora.dropout import Masks
from shardtune.model.transfers import to_device


class Adapter(NamedTuple):
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scaling: float
    dropout: Any  # the module, if it drops anything now


class Saved(NamedTuple):
    a: Tensor  # [ranks, in]
    b: Tensor  # transposed: [ranks, joined width]
    low: Tensor  # [tokens, ranks]


@lru_cache(64)
def _blocks(
    widths: tuple[int, ...], members: tuple[int, ...], rank: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The transposed joined B's zeros, and the place in it of each element of the members' stacked B matrices."""
    starts = [0, *accumulate(widths)]
    outputs = np.concatenate([np.arange(starts[member], starts[member + 1]) for member in members])[:, None]
    ranks = np.arange(rank * len(members)).reshape(-1, rank).repeat([widths[member] for member in members], 0)
    with torch.inference_mode(False):
        zeros = torch.zeros(rank * len(members), starts[-1], dtype=dtype, device=device)
        return zeros, (to_device(ranks, device), to_device(outputs, device))


def _stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return cast(torch.cat([*tensors]) if tensors[1:] else tensors[0], dtype)


class JoinedAdapters:
    """For one forward pass and its backward pass. `adapters` are by the layer's number, and of one kind."""

    def __init__(self, adapters: dict[int, Adapter], widths: tuple[int, ...], x: Tensor) -> None:
        self.adapters, first = [*adapters.values()], next(iter(adapters.values()))
        self._rank, self._widths = first.a.shape[0], [widths[member] for member in adapters]
        self._blocks = _blocks(widths, (*adapters,), self._rank, x.dtype, x.device) if widths[1:] else None
        modules = tuple(adapter.dropout for adapter in self.adapters)
        self._masks = first.dropout and Masks(modules, x, first.a.shape[1])
        self._scaling = first.scaling / (1 - first.dropout.p) if first.dropout else first.scaling

    @classmethod
    def by_kind(cls, adapters: dict[int, Adapter], widths: tuple[int, ...], x: Tensor) -> list["JoinedAdapters"]:
        """Ranks are read on each call, since an averaged adapter under evaluation has higher ones."""
        kinds: dict[Any, dict[int, Adapter]] = {}
        for number, one in adapters.items():
            kinds.setdefault((one.a.shape[0], one.scaling, one.dropout and one.dropout.p), {})[number] = one
        return [cls(own, widths, x) for own in kinds.values()]

    def _each(self, stacked: Tensor) -> Tensor:
        """From [ranks, n] to [adapters, rank, n]."""
        return stacked.unflatten(0, (-1, self._rank))

    def add_to(self, output: Tensor, x: Tensor) -> Saved:
        a = _stacked([adapter.a for adapter in self.adapters], x.dtype)
        b = _stacked([adapter.b for adapter in self.adapters], x.dtype)
        b = self._blocks[0].index_put(self._blocks[1], b) if self._blocks else b.t()
        if self._masks:
            low = torch.bmm(self._masks().mul_(x), self._each(a).mT).transpose(0, 1).flatten(1)
        else:
            low = linear(x, a)
        output.addmm_(low, b, alpha=self._scaling)
        return Saved(a, b, low)

    def add_input_gradient(self, of_x: Tensor | None, saved: Saved, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns what `gradients` needs: the gradient of `low` before the scaling [ranks, tokens], and the masks."""
        of_low, masks = linear(upstream, saved.b), self._masks() if self._masks else None
        if of_x is not None and masks is None:
            of_x.addmm_(of_low, saved.a, alpha=self._scaling)
        elif of_x is not None and masks is not None:
            for own, a, mask in zip(of_low.split(self._rank, 1), self._each(saved.a), masks, strict=True):
                of_x.addcmul_(torch.mm(own, a), mask, value=self._scaling)
        return of_low.t(), masks

    def gradients(
        self, saved: Saved, upstream: Tensor, x: Tensor, of_low: Tensor, masks: Tensor | None
    ) -> list[Tensor]:
        """Of the adapters' A matrices, and then of their B matrices."""
        scaled: dict[str, Any] = {"beta": 0, "alpha": self._scaling}  # so the first argument gives only the shape
        if masks is None:
            of_a = torch.addmm(saved.a, of_low, x, **scaled)
        else:
            of_a = torch.baddbmm(self._each(saved.a), self._each(of_low), masks.mul_(x), **scaled).flatten(0, 1)
        # With the rank as the first dimension, a CPU takes this product up to several times as fast.
        of_b = torch.addmm(saved.b, saved.low.t(), upstream, **scaled)
        of_b = of_b[self._blocks[1]] if self._blocks else of_b.t()
        of_a, of_b = (cast(gradient, self.adapters[0].a.dtype) for gradient in (of_a, of_b))
        if not self.adapters[1:]:
            return [of_a, of_b]
        return [*of_a.split_with_sizes([self._rank] * len(self.adapters)), *of_b.split_with_sizes(self._widths)]
