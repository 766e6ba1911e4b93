"""Frozen linear layers and their LoRA or DoRA adapters, with the forward and the backward pass written out.

Autograd would give every term a tensor of its own, and then add them. Here the adapter's output and the input's
gradient accumulate in place, and layers that read one input make one product with all their A matrices. The frozen
weights are never saved: they are read again for the backward pass, so ZeRO-3 can release them in between, and
quantised ones are dequantised once in each pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardtune.model.lora.layers import ADAPTER, dropout_of, factors, fused_variant, has_dora, magnitude
from shardtune.model.quantization import dense_weight

Kept = dict[Any, Tensor]  # what a forward pass leaves for its backward pass
Activation = tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]  # and its gradient(upstream, input)
SILU: Activation = functional.silu, torch.ops.aten.silu_backward.default
GELU_TANH: Activation = (
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda upstream, x: torch.ops.aten.gelu_backward.default(upstream, x, approximate="tanh"),
)


def can_project(layer: Any, dtype: torch.dtype) -> bool:
    """Whether this is a frozen linear layer whose adapter, if it has one, has no dropout and computes in `dtype`."""
    if variant := fused_variant(layer):
        if variant.dtype not in (None, dtype) or dropout_of(layer):
            return False
        layer = layer.get_base_layer()
    return isinstance(layer, nn.Linear | Conv1D) and not any(p.requires_grad for p in layer.parameters())


class _Layer:
    def __init__(self, layer: Any) -> None:
        self.module, self.variant = layer, fused_variant(layer)
        self.base = layer.get_base_layer() if self.variant else layer
        self.is_dora = bool(self.variant) and has_dora(layer)
        # A, B and the magnitude
        self.trained = [*factors(layer), *([magnitude(layer)] if self.is_dora else [])] if self.variant else []
        self.scaling = layer.scaling[ADAPTER] if self.variant else 0.0


class Projections:
    """Layers that read the same input [tokens, in]. Calling it gives each one's output."""

    def __init__(self, *layers: nn.Module) -> None:
        self._layers = [_Layer(layer) for layer in layers]
        self._adapted = [layer for layer in self._layers if layer.trained]
        self.trained = [parameter for layer in self._adapted for parameter in layer.trained]

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = _Project.apply(self, _in_compute_dtype(x), *self.trained)
        return outputs

    def _by_layer(self, joined: Tensor, dim: int) -> dict[_Layer, Tensor]:
        """Split by LoRA rank, read on each call: an averaged adapter under evaluation has a higher one."""
        parts = joined.split([len(layer.trained[0]) for layer in self._adapted], dim) if self._adapted[1:] else [joined]
        return dict(zip(self._adapted, parts, strict=True))

    def forward(self, x: Tensor, keeps_outputs: bool = False) -> tuple[list[Tensor], Kept]:
        kept: Kept = {}
        if self._adapted:
            a: list[Tensor] = [layer.trained[0] for layer in self._adapted]
            kept["a"] = (torch.cat(a) if a[1:] else a[0]).to(x.dtype)  # [ranks, in]
            kept["low"] = x @ kept["a"].T  # [tokens, ranks]
            lows = self._by_layer(kept["low"], 1)
        outputs = []
        for layer in self._layers:
            weight, bias = dense_weight(layer.base), None if layer.is_dora else layer.base.bias
            used = weight.to(x.dtype).T
            raw = x @ used if bias is None else torch.addmm(bias.to(x.dtype), x, used)
            if layer.variant:
                b = kept["b", layer] = layer.trained[1].to(x.dtype)
                raw.addmm_(lows[layer], b.T, alpha=layer.scaling)
                if layer.is_dora:
                    norms = layer.variant.norms(layer.module, weight, self._by_layer(kept["a"], 0)[layer], b)
                    # The gain is the scale minus 1, since half precision would round a scale near 1 to 1.
                    kept["norms", layer], kept["gain", layer] = norms, (layer.trained[2] / norms - 1).to(x.dtype)
            if layer.is_dora or keeps_outputs:
                kept["raw", layer] = raw
            outputs.append(_scaled(layer, raw, kept))
        return outputs, kept

    def outputs(self, kept: Kept) -> list[Tensor]:
        """Those of a forward pass with `keeps_outputs`."""
        return [_scaled(layer, kept["raw", layer], kept) for layer in self._layers]

    def backward(
        self, x: Tensor, kept: Kept, upstream: Sequence[Tensor], of_input: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradients of the input, if asked for, and of `trained`."""
        of_x, of_lows, gradients = None, [], []
        lows = self._by_layer(kept["low"], 1) if self._adapted else {}
        for layer, gradient in zip(self._layers, upstream, strict=True):
            of_magnitude = []
            if layer.is_dora:  # as in the DoRA paper (section 4.3) and in PEFT, the norm is a constant here
                product = gradient * kept["raw", layer]
                of_magnitude = [product.sum(0, dtype=torch.float32) / kept["norms", layer]]
                gradient = torch.addcmul(gradient, gradient, kept["gain", layer], out=product)
            if of_input:
                weight = dense_weight(layer.base).to(x.dtype)
                of_x = gradient @ weight if of_x is None else of_x.addmm_(gradient, weight)
            if layer.trained:
                # Both products have the LoRA rank as their first dimension, which is several times as fast on a CPU.
                of_lows.append(_product(kept["b", layer].T, gradient.T, layer.scaling))
                of_b = _product(lows[layer].T, gradient, layer.scaling).T
                gradients.append([of_b.to(torch.float32, memory_format=torch.contiguous_format), *of_magnitude])
        if not self._adapted:
            return of_x, []
        of_low = torch.cat(of_lows) if of_lows[1:] else of_lows[0]  # [ranks, tokens]
        if of_x is not None:
            of_x.addmm_(of_low.T, kept["a"])
        of_a = self._by_layer((of_low @ x).float(), 0).values()
        return of_x, [gradient for first, rest in zip(of_a, gradients, strict=True) for gradient in (first, *rest)]


def _scaled(layer: _Layer, raw: Tensor, kept: Kept) -> Tensor:
    if not layer.is_dora:
        return raw
    output = torch.addcmul(raw, raw, kept["gain", layer])
    return output if layer.base.bias is None else output.add_(layer.base.bias)


def _product(left: Tensor, right: Tensor, factor: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=factor)


def _in_compute_dtype(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def _save(ctx: Any, x: Tensor, kept: Kept) -> None:
    """With `save_for_backward`, so that gradient checkpointing can drop them."""
    ctx.keys = list(kept)
    ctx.save_for_backward(x, *kept.values())


def _saved(ctx: Any) -> tuple[Tensor, Kept]:
    x, *tensors = ctx.saved_tensors
    return x, dict(zip(ctx.keys, tensors, strict=True))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layers: Projections, x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        outputs, kept = layers.forward(x)
        ctx.layers = layers
        _save(ctx, x, kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        of_x, of_trained = ctx.layers.backward(*_saved(ctx), upstream, ctx.needs_input_grad[1])
        return None, of_x, *of_trained


class GatedMlp:
    """down(activation(gate(x)) * up(x)). It saves two of its four intermediate tensors and recomputes the rest."""

    def __init__(self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Activation) -> None:
        self.first, self.second, self.activation = Projections(gate, up), Projections(down), activation

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _GatedMlp.apply(self, _in_compute_dtype(x), *self.first.trained, *self.second.trained)
        return output


class _GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: GatedMlp, x: Tensor, *_: Tensor) -> Tensor:
        (gate, up), first = mlp.first.forward(x, keeps_outputs=True)
        (output,), second = mlp.second.forward(mlp.activation[0](gate).mul_(up))
        ctx.mlp = mlp
        _save(ctx, x, first | {("down", key): tensor for key, tensor in second.items()})
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        mlp, (x, kept) = ctx.mlp, _saved(ctx)
        second = {key[1]: tensor for key, tensor in kept.items() if key[0] == "down"}
        gate, up = mlp.first.outputs(kept)
        activated = mlp.activation[0](gate)
        of_product, of_second = mlp.second.backward(activated * up, second, [upstream], True)
        of_up = activated.mul_(of_product)
        of_gate = mlp.activation[1](of_product.mul_(up), gate)
        del gate, up, of_product
        of_x, of_first = mlp.first.backward(x, kept, [of_gate, of_up], ctx.needs_input_grad[1])
        return None, of_x, *of_first, *of_second
