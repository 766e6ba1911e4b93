"""`torch_compile`: the rotary embedding and the gated activation of the fused blocks, each as one compiled kernel.

Only these small functions are compiled, for any number of tokens. ZeRO's hooks, packing and the adapters stay outside.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtune.errors import UserError, first_line
from shardtune.model.fast.gated_mlp import Activation, Gating
from shardtune.model.fast.rotary import Rotate, rotate

_TOLERANCE = 4  # roundings of the dtype, relative to a result's norm. Compiled code rounds less often.


class _CompiledGating(NamedTuple):
    gated: Callable[[Tensor], Tensor]
    gated_backward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each state of autograd or autocast, and each base that an input is a view of, would be compiled anew."""
    compiled = torch.compile(function, dynamic=True)

    def call(*tensors: Tensor) -> Any:
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            return compiled(*(tensor.detach() for tensor in tensors))

    return call


def _prove(ours: Any, stock: Any, shapes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device) -> None:
    """Both must give the same results, and leave their inputs alike."""
    results = []
    for function in (ours, stock):
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
        try:
            found = function(*inputs)
        except Exception as error:  # Triton and the C++ compiler have errors of their own
            raise UserError(f"torch_compile fails here ({first_line(error)}). Leave it out.") from None
        results.append([*inputs, *(found if isinstance(found, tuple) else [found] * (found is not None))])
    for first, second in zip(*results, strict=True):
        if not (first - second).float().norm() <= _TOLERANCE * torch.finfo(dtype).eps * second.float().norm():
            raise UserError("The code of torch_compile gives other results than PyTorch's own here. Leave it out.")


@cache
def compiled_rotate(dtype: torch.dtype, device: torch.device) -> Rotate:
    def plain(x: Tensor, cos: Tensor, sin: Tensor) -> None:
        x.copy_(x * cos + x.flip(2) * sin)

    _prove(compiled := _compiled(plain), rotate, [(37, 5, 2, 8), (37, 1, 2, 8), (37, 1, 2, 8)], dtype, device)
    return compiled


@cache
def compiled_gating(activation: Activation, dtype: torch.dtype, device: torch.device) -> Gating:
    function, gradient = activation

    def gated(joined: Tensor) -> Any:
        gate, up = joined.unflatten(1, (2, -1)).unbind(1)
        return function(gate) * up

    def gated_backward(joined: Tensor, of_product: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = joined.unflatten(1, (2, -1)).unbind(1)
        activated = function(gate)
        return activated * up, torch.cat([gradient(of_product * up, gate), of_product * activated], 1)

    compiled = _CompiledGating(_compiled(gated), _compiled(gated_backward))
    _prove(compiled.gated, activation.gated, [(37, 48)], dtype, device)
    _prove(compiled.gated_backward, activation.gated_backward, [(37, 48), (37, 24)], dtype, device)
    return compiled
