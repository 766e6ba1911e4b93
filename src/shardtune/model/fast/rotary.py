"""The rotary embedding. Its gradient is the rotation back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtune.model.fast.fused_projections import Call, Projections, in_compute_dtype
from shardtune.model.fast.row_layout import RowLayout

Rotate = Callable[[Tensor, Tensor, Tensor], object]


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, on [tokens, heads, 2, half a head]."""
    swapped = x.flip(2)
    x.mul_(cos).addcmul_(swapped, sin)


class Rotation(NamedTuple):
    """Tables [tokens, 1, 2, half a head]. A sine has the sign with which each half of a head takes the other."""

    rotate: Rotate
    cos: Tensor
    there: Tensor
    back: Tensor

    @classmethod
    def of(cls, _: RowLayout, rotate: Rotate, cos: Tensor, sin: Tensor) -> "Rotation":
        """From the model's tables [1, tokens, head size], whose halves are equal."""
        cos, sin = (table.reshape(table.shape[1], 1, 2, -1) for table in (cos, sin))
        there = torch.cat([-sin[:, :, :1], sin[:, :, 1:]], 2)
        return cls(rotate, cos, there, -there)

    def apply(self, x: Tensor, heads: int, is_backward: bool = False) -> Tensor:
        """In place, on the first heads of a contiguous x [tokens, ...]."""
        half = self.cos.shape[3]
        first = x.as_strided((x.shape[0], heads, 2, half), (x.stride(0), 2 * half, half, 1))
        self.rotate(first, self.cos, self.back if is_backward else self.there)
        return x


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rotation: Rotation, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        ctx.rotation, ctx.heads = rotation, (q.shape[1], k.shape[1])
        return rotation.apply(torch.cat([q, k], 1), sum(ctx.heads)).split_with_sizes(ctx.heads, 1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.rotation.apply(torch.cat(upstream, 1), sum(ctx.heads), True).split_with_sizes(ctx.heads, 1)


def rotated(rotation: Rotation, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Of [tokens, heads, head size]."""
    found: tuple[Tensor, Tensor] = _Rotated.apply(rotation, q, k)
    return found


class _RotatedProjections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Projections, rotation: Rotation, x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.rotation, size = Call(qkv, x), rotation, 2 * rotation.cos.shape[3]
        output, saved = ctx.call.forward(x)
        ctx.save_for_backward(x, *saved)
        ctx.heads = [width // size for width in qkv.widths]
        return rotation.apply(output, sum(ctx.heads[:2])).view(x.shape[0], -1, size).split_with_sizes(ctx.heads, 1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        joined = ctx.rotation.apply(torch.cat(upstream, 1).view(x.shape[0], -1), sum(ctx.heads[:2]), True)
        return None, None, ctx.call.input_gradient(saved, joined, ctx.needs_input_grad[2]), *ctx.call.gradients(x)


def rotated_projections(qkv: Projections, rotation: Rotation, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [tokens, heads, head size], of which the first two are rotated where they stand."""
    found: tuple[Tensor, Tensor, Tensor] = _RotatedProjections.apply(qkv, rotation, in_compute_dtype(x), *qkv.trained)
    return found
