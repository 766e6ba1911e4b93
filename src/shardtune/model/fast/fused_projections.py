"""Linear layers and their LoRA or DoRA adapters, with the forward and the backward pass written out.

Autograd would give every term a tensor of its own, and then add them. Here layers that read one input write one joined
output, in which their adapters and the input's gradient accumulate in place. The base weights are never saved: they
are read again for the backward pass, so ZeRO-3 can release them in between, and quantised ones are dequantised once in
each pass.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardtune.model.dtypes import cast
from shardtune.model.fast.joined_adapters import Adapter, JoinedAdapters, Saved
from shardtune.model.fast.products import linear, matmul
from shardtune.model.lora.layers import ADAPTER, dropout_of, factors, fused_variant, has_dora, magnitude
from shardtune.model.quantization import dense_weight

_NEARLY_ZERO = 1e-20  # added to DoRA's magnitudes, since their gradient is divided by them


def can_project(layer: Any, dtype: torch.dtype) -> bool:
    """Whether this is a linear layer whose adapter, if it has one, computes in `dtype`.

    DoRA with dropout cannot be fused, since it multiplies the base weight with both forms of the input. Nor can a
    layer with hooks, since a fused one is never called.
    """
    hooks = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    if any(getattr(module, kind) for module in layer.modules() for kind in hooks):
        return False
    if variant := fused_variant(layer):
        if variant.dtype not in (None, dtype) or dropout_of(layer) >= 1 or (dropout_of(layer) and has_dora(layer)):
            return False
        layer = layer.get_base_layer()
    return isinstance(layer, nn.Linear | Conv1D)


class _Layer:
    def __init__(self, layer: Any) -> None:
        self.module, self.variant = layer, fused_variant(layer)
        self.base = layer.get_base_layer() if self.variant else layer
        self.width: int = self.base.nf if isinstance(self.base, Conv1D) else self.base.out_features
        self.factors = factors(layer) if self.variant else ()
        self.magnitude = magnitude(layer) if self.variant and has_dora(layer) else None
        self.dropout = layer.lora_dropout[ADAPTER] if self.variant and dropout_of(layer) else None

    @property
    def adapter(self) -> Adapter:
        dropout = self.dropout if self.module.training else None
        return Adapter(*self.factors, self.module.scaling[ADAPTER], dropout)  # type: ignore[call-arg]


@lru_cache(64)
def _constant(value: float, size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([size], value, dtype=torch.float32, device=device)


class Projections:
    """Layers that read the same input. Calling it gives their outputs side by side."""

    def __init__(self, *layers: nn.Module) -> None:
        self.layers = [_Layer(layer) for layer in layers]
        self.widths = tuple(layer.width for layer in self.layers)
        self.has_dora = any(layer.magnitude is not None for layer in self.layers)
        self._own = [(*layer.factors, layer.magnitude) for layer in self.layers]

    @property
    def trained(self) -> list[Tensor]:
        """Read on each call, since a callback may freeze or unfreeze a weight."""
        each = ((*own, layer.base.weight, layer.base.bias) for own, layer in zip(self._own, self.layers, strict=True))
        return [tensor for own in each for tensor in own if tensor is not None and tensor.requires_grad]

    def __call__(self, x: Tensor) -> Tensor:
        output: Tensor = _Project.apply(self, in_compute_dtype(x), *self.trained)
        return output

    def split(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.widths, -1) if self.widths[1:] else [joined]

    def join(self, vectors: Sequence[Tensor | None], missing: float, device: torch.device) -> Tensor:
        """One number for each output."""
        pairs = zip(vectors, self.widths, strict=True)
        parts = [_constant(missing, width, device) if vector is None else vector for vector, width in pairs]
        return torch.cat(parts) if parts[1:] else parts[0]


class Call:
    """One forward pass of `Projections` on x [tokens, in], and its backward pass.

    It holds no activation. The caller saves those that `forward` returns, so that gradient checkpointing can drop them.
    """

    def __init__(self, projections: Projections, x: Tensor) -> None:
        self._all, self._layers, self._trained = projections, projections.layers, projections.trained
        adapters = {number: layer.adapter for number, layer in enumerate(self._layers) if layer.factors}
        self._adapters = JoinedAdapters.by_kind(adapters, projections.widths, x)

    def forward(self, x: Tensor, keeps_output: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The output, which is the caller's to change unless it `keeps_output`, and the tensors to save."""
        has_dora, norms = self._all.has_dora, []
        output = x.new_empty(x.shape[0], sum(self._all.widths)) if self._layers[1:] else None
        parts = [None] if output is None else self._all.split(output)
        for layer, part in zip(self._layers, parts, strict=True):
            weight, bias = dense_weight(layer.base), None if has_dora else layer.base.bias
            found = linear(x, cast(weight, x.dtype), None if bias is None else cast(bias, x.dtype), part)
            is_dora = layer.variant and layer.magnitude is not None
            norms.append(layer.variant.norms(layer.module, weight, x.dtype) if layer.variant and is_dora else None)
        output = found if output is None else output
        saved = [tensor for adapters in self._adapters for tensor in adapters.add_to(output, x)]
        if has_dora:
            magnitudes = self._all.join([layer.magnitude for layer in self._layers], 1.0, x.device) + _NEARLY_ZERO
            scale = magnitudes / self._all.join(norms, 1.0, x.device)  # in fp32: half precision would round it to 1
            saved += [magnitudes, scale, output.mul_(scale)]
            output = self.output(saved)
            return output if keeps_output or output is not saved[-1] else output.clone(), saved
        return output, [*saved, output] if keeps_output else saved

    def output(self, saved: Sequence[Tensor]) -> Tensor:
        """Again, after a forward pass that `keeps_output`. DoRA does not scale the bias."""
        biases = [layer.base.bias for layer in self._layers]
        if not self._all.has_dora or all(bias is None for bias in biases):
            return saved[-1]
        return saved[-1] + cast(self._all.join(biases, 0.0, saved[-1].device), saved[-1].dtype)

    def input_gradient(self, saved: Sequence[Tensor], upstream: Tensor, is_needed: bool = True) -> Any:
        """The first half of the backward pass, which does not read the input."""
        self._found: dict[Tensor, Tensor] = {}
        for number, layer in enumerate(self._layers):
            if (bias := layer.base.bias) is not None and bias.requires_grad:
                self._found[bias] = self._all.split(upstream)[number].sum(0, dtype=torch.float32)
        upstream = self._through_magnitudes(upstream, *saved[-3:]) if self._all.has_dora else upstream
        of_x, parts = None, self._all.split(upstream)
        for layer, part in zip(self._layers, parts, strict=True) if is_needed else ():
            of_x = matmul(part, cast(dense_weight(layer.base), part.dtype), of_x)
        own = [Saved(*saved[3 * number : 3 * number + 3]) for number in range(len(self._adapters))]
        lows = [one.add_input_gradient(of_x, its, upstream) for one, its in zip(self._adapters, own, strict=True)]
        self._halfway = upstream, parts, own, lows
        return of_x

    def _through_magnitudes(self, upstream: Tensor, magnitudes: Tensor, scale: Tensor, scaled: Tensor) -> Tensor:
        """As in the DoRA paper (section 4.3) and in PEFT, the norm is a constant here.

        Batch normalisation with fixed statistics scales each column too, and has one kernel for both gradients.
        """
        statistics = [_constant(value, len(scale), scale.device) for value in (0.0, 1.0)] * 2
        of_unscaled, sums, _ = torch.ops.aten.native_batch_norm_backward.default(
            upstream, scaled, scale, *statistics, False, 0.0, [True, True, False]
        )
        for layer, gradient in zip(self._layers, self._all.split(sums.div_(magnitudes)), strict=True):
            self._found |= {} if layer.magnitude is None else {layer.magnitude: gradient}
        result: Tensor = of_unscaled
        return result

    def gradients(self, x: Tensor) -> list[Tensor]:
        """The second half: those of `Projections.trained`."""
        (upstream, parts, own, lows), found = self._halfway, self._found
        del self._halfway, self._found
        for one, saved, low in zip(self._adapters, own, lows, strict=True):
            matrices = [*(adapter.a for adapter in one.adapters), *(adapter.b for adapter in one.adapters)]
            found.update(zip(matrices, one.gradients(saved, upstream, x, *low), strict=True))
        for layer, part in zip(self._layers, parts, strict=True):
            if (weight := layer.base.weight).requires_grad:
                found[weight] = torch.mm(x.t(), part) if isinstance(layer.base, Conv1D) else torch.mm(part.t(), x)
        return [found[tensor] for tensor in self._trained]


def in_compute_dtype(x: Tensor) -> Tensor:
    """As [tokens, in]."""
    x = x.reshape(-1, x.shape[-1]) if x.ndim != 2 else x
    return cast(x, torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projections: Projections, x: Tensor, *_: Tensor) -> Tensor:
        ctx.call = Call(projections, x)
        output: Tensor
        output, saved = ctx.call.forward(x)
        ctx.save_for_backward(x, *saved)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        return None, ctx.call.input_gradient(saved, upstream, ctx.needs_input_grad[1]), *ctx.call.gradients(x)
