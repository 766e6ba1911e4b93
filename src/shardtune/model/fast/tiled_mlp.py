"""A gated MLP over many tokens, a tile at a time. It saves only its input, so no wide tensor outlives its tile."""

from typing import Any

import torch
from torch import Tensor

from shardtune.model.fast.fused_projections import Call, in_compute_dtype
from shardtune.model.fast.gated_mlp import GatedMlp
from shardtune.model.lora.dropout import narrowed

TILE = 2048  # tokens: enough for the matrix products' full speed


def in_tiles(mlp: GatedMlp, layer: Any, x: Tensor) -> Tensor:
    """Only where the decoder layer is checkpointed, since the backward pass then computes the MLP again anyway."""
    is_checkpointed = layer.gradient_checkpointing and layer.training
    if x.numel() <= TILE * x.shape[-1] or (torch.is_grad_enabled() and not is_checkpointed):
        return mlp(x)
    x, calls = in_compute_dtype(x), []
    for start in range(0, len(x), TILE):
        with narrowed(own := slice(start, start + TILE), of=len(x)):
            calls.append((own, *mlp.calls(x[own])))
    # Checkpointing ends its repetition once the last tensor is saved, which is before the output is computed.
    output: Tensor = _Deferred.apply(mlp, calls, x, *mlp.first.trained, *mlp.second.trained)
    with torch.no_grad():
        for own, first, second in calls:
            output.detach()[own] = mlp.forward(first, second, x[own])[0]
    return output


class _Deferred(torch.autograd.Function):
    """Its output is for the caller to fill."""

    @staticmethod
    def forward(ctx: Any, mlp: GatedMlp, calls: list[tuple[slice, Call, Call]], x: Tensor, *_: Tensor) -> Tensor:
        ctx.mlp, ctx.calls = mlp, calls
        ctx.save_for_backward(x)
        return x.new_empty(len(x), mlp.second.widths[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,), sums = ctx.saved_tensors, list[Tensor]()
        of_x = torch.empty_like(x)
        for own, first, second in ctx.calls:
            _, *saved = ctx.mlp.forward(first, second, x[own])
            of_x[own], *found = ctx.mlp.backward(first, second, x[own], *saved, upstream[own])
            sums = [*map(Tensor.add_, sums, found)] if sums else [gradient.float() for gradient in found]
        return None, None, of_x, *sums
