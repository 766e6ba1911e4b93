"""down(activation(gate(x)) * up(x)). It saves two of its four intermediate tensors, and recomputes the rest."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardtune.model.fast.fused_projections import Call, Projections, in_compute_dtype

_aten = torch.ops.aten


class Gating(Protocol):
    """`joined` is the gate beside the other projection, and their product is the input of the last."""

    def gated(self, joined: Tensor, /) -> Tensor:
        """The product."""

    def gated_backward(self, joined: Tensor, of_product: Tensor, /) -> tuple[Tensor, Tensor]:
        """The product again, and the gradient of `joined`."""


class Activation(NamedTuple):
    """Operators of torch, which can write into a given tensor."""

    function: Any
    gradient: Any

    def gated(self, joined: Tensor) -> Tensor:
        gate, up = joined.chunk(2, 1)
        product: Tensor = self.function(gate).mul_(up)
        return product

    def gated_backward(self, joined: Tensor, of_product: Tensor) -> tuple[Tensor, Tensor]:
        of_joined = torch.empty_like(joined)
        (gate, up), (of_gate, of_up) = joined.chunk(2, 1), of_joined.chunk(2, 1)
        activated = self.function(gate, out=of_up)
        self.gradient(torch.mul(of_product, up, out=of_gate), gate, grad_input=of_gate)
        product = activated * up
        activated.mul_(of_product)
        return product, of_joined


SILU = Activation(_aten.silu, _aten.silu_backward)
GELU_TANH = Activation(partial(_aten.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh"))


class GatedMlp:
    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Gating) -> None:
        self.first, self.second, self.activation = Projections(gate, up), Projections(down), activation

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _GatedMlp.apply(self, in_compute_dtype(x), *self.first.trained, *self.second.trained)
        return output

    def calls(self, x: Tensor) -> tuple[Call, Call]:
        return Call(self.first, x), Call(self.second, x)

    def forward(self, first: Call, second: Call, x: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The output, and what each of the two calls has to save."""
        joined, of_first = first.forward(x, keeps_output=True)
        output, of_second = second.forward(self.activation.gated(joined))
        return output, of_first, of_second

    def backward(
        self,
        first: Call,
        second: Call,
        x: Tensor,
        of_first: list[Tensor],
        of_second: list[Tensor],
        upstream: Tensor,
        needs_input: bool = True,
    ) -> tuple[Any, ...]:
        """The gradients of `x` and of the trained weights."""
        of_product = second.input_gradient(of_second, upstream)
        product, of_joined = self.activation.gated_backward(first.output(of_first), of_product)
        del of_product
        later = second.gradients(product)
        del product
        return first.input_gradient(of_first, of_joined, needs_input), *first.gradients(x), *later


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: GatedMlp, x: Tensor, *_: Tensor) -> Tensor:
        ctx.mlp, ctx.calls = mlp, (calls := mlp.calls(x))
        output, of_first, of_second = mlp.forward(*calls, x)
        ctx.count = len(of_first)
        ctx.save_for_backward(x, *of_first, *of_second)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        own = saved[: ctx.count], saved[ctx.count :]
        return None, *ctx.mlp.backward(*ctx.calls, x, *own, upstream, ctx.needs_input_grad[1])
