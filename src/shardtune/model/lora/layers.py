"""The arithmetic of LoRA and DoRA layers, as a PEFT layer variant.

It serves the plain path, the head, `generate`, and the layers that `fused_projections.py` cannot. It differs from
PEFT's in three ways. A and B stay fp32 and are cast for the matmul, so `lora_dtype` costs no precision in the update.
DoRA's norms come from rank-sized products, with no dense BA. And it reads the adapter's tensors without calling their
modules, which under ZeRO-3 makes one gather per layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, LoraVariant, ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from shardtune.model.capabilities import add_capability, overridden
from shardtune.model.hf_compat import Override, custom_variant
from shardtune.model.quantization import dense_product, dense_weight

ADAPTER = "default"


def is_linear_adapter(module: Any) -> bool:
    """LoRA on a linear layer, quantised or not, as opposed to on an embedding or a stack of experts."""
    if not isinstance(module, LoraLayer) or isinstance(module, ParamWrapper):
        return False
    base = module.get_base_layer()
    return isinstance(base, nn.Linear) or type(base).__name__ == "Conv1D"


def is_applied(layer: Any) -> bool:
    """Whether the forward pass adds this adapter and no other. Like PEFT's, it first unmerges one that is disabled."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    return not (layer.disable_adapters or layer.merged) and layer.active_adapters == [ADAPTER]


def factors(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    """A [rank, in] and B [out, rank]."""
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight


def has_dora(layer: Any) -> bool:
    return ADAPTER in layer.lora_magnitude_vector


def dropout_of(layer: Any) -> float:
    return float(getattr(layer.lora_dropout[ADAPTER], "p", 0.0))


def magnitude(layer: Any) -> nn.Parameter:
    weight: nn.Parameter = layer.lora_magnitude_vector[ADAPTER].weight
    return weight


def _squared_norms(weight: Tensor) -> Tensor:
    squares: Tensor = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    return squares


@torch.no_grad()
def row_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float, squares: Tensor | None = None) -> Tensor:
    """The norm of each row of W + sBA, in fp32, from ||W||^2 + 2s<W, BA> + s^2 ||BA||^2. `squares` is the first."""
    with torch.autocast(weight.device.type, enabled=False):
        if weight.is_cuda and weight.dtype == a.dtype != torch.float32:  # the same sums, without a copy of W
            cross = torch.mm(weight, a.T, out_dtype=torch.float32)
        else:
            cross = weight.float() @ a.float().T
        a, b = a.float(), b.float()
        adapter_terms = cross.addmm_(b, a @ a.T, beta=2 * scaling, alpha=scaling**2).mul_(b).sum(1)
        return adapter_terms.add_(_squared_norms(weight) if squares is None else squares).clamp_min_(0).sqrt_()


class FusedLora(LoraVariant):
    def __init__(self, dtype: torch.dtype | None, stock: dict[str, Any]) -> None:
        self.dtype, self.stock = dtype, stock  # a dtype of None follows the forward pass; `stock` are PEFT's variants
        self._weights_are_fixed = False
        self._norms: Tensor | None = None
        self._squares: Tensor | None = None

    def fix_weights(self, are_fixed: bool) -> None:
        self._weights_are_fixed, self._norms = are_fixed, None

    def run_stock(self, module: Any, method: str, *arguments: Any, **keywords: Any) -> None:
        """PEFT's own `merge` or `unmerge`. Both change the base weight, and with it DoRA's cached norms."""
        self._norms = self._squares = None
        with overridden([(module, "lora_variant", self.stock)]):
            getattr(type(module), method)(module, *arguments, **keywords)

    def norms(self, module: Any, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """DoRA's row norms, given the layer's dense weight and its factors as the forward pass uses them."""
        if self._norms is not None:
            return self._norms
        if self._squares is None or module.get_base_layer().weight.requires_grad:
            self._squares = _squared_norms(weight.detach())
        norms = row_norms(weight, a, b, module.scaling[ADAPTER], self._squares)
        self._norms = norms if self._weights_are_fixed else None
        return norms

    def forward(self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        """The layer's output, given `result`, that of its base."""
        a, b = factors(module)
        scaling = module.scaling[ADAPTER]
        dropout = dropout_of(module) if module.training else 0.0
        if dropout:
            x = functional.dropout(x, dropout)
        # At inference without autocast, as in `generate`, PEFT computes in the adapter's fp32 on any base.
        is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type))
        sum_dtype = torch.promote_types(result.dtype, a.dtype) if is_inference else result.dtype
        dtype = self.dtype or sum_dtype
        with torch.autocast(x.device.type, enabled=False) if self.dtype else nullcontext():
            a_used, b_used = a.to(dtype), b.to(dtype)
            update = (functional.linear(x.to(dtype), a_used) * scaling) @ b_used.T
        if not has_dora(module):
            return result + update.to(sum_dtype)

        base = module.get_base_layer()
        weight = dense_weight(base) if self._norms is None else base.weight  # cached norms do not read it
        # As in the DoRA paper (section 4.3) and in PEFT, the norm is a constant of the backward pass.
        scale = magnitude(module) / self.norms(module, weight, a_used, b_used)
        if dropout:  # `result` was computed without dropout
            unbiased = dense_product(x, base)
        elif base.bias is None:
            unbiased = result
        else:
            unbiased = result - base.bias
        return result + (scale - 1).to(sum_dtype) * unbiased + scale.to(sum_dtype) * update.to(sum_dtype)


def fused_variant(layer: Any) -> FusedLora | None:
    variant = getattr(layer, "lora_variant", {}).get(ADAPTER)
    return variant if isinstance(variant, FusedLora) else None


class DoraNorms:
    """Lets a model's DoRA layers compute their norms once for all the micro-batches of a step."""

    def __init__(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if is_linear_adapter(layer) and has_dora(layer)]
        self._variants = [variant for layer in layers if (variant := fused_variant(layer))]

    @contextmanager
    def held(self) -> Iterator[None]:
        """No weight may change in here. Outside, no norm is kept, so none can go stale."""
        for variant in self._variants:
            variant.fix_weights(True)
        try:
            yield
        finally:
            for variant in self._variants:
                variant.fix_weights(False)


def use_fused_layers(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Each layer also lists its children's tensors as `borrowed_parameters`, which ZeRO-3 gathers with its own."""
    for layer in model.modules():
        if not isinstance(layer, LoraLayer):
            continue
        overrides: list[Override] = [(layer, "borrowed_parameters", list(layer.parameters()))]
        if is_linear_adapter(layer):
            earlier = fused_variant(layer)
            variant = FusedLora(dtype, earlier.stock if earlier else layer.lora_variant)
            overrides += custom_variant(layer, ADAPTER, variant)
            overrides += [(layer, name, partial(variant.run_stock, layer, name)) for name in ("merge", "unmerge")]
        elif isinstance(layer, ParamWrapper):
            # PEFT moves the weight to a child during each call. ZeRO-3 plans its gathers by what a module lists.
            base = layer.get_base_layer()
            add_capability(base, "fused_adapter_layers", [(base, "borrowed_parameters", [*base.parameters(False)])])
        add_capability(layer, "fused_adapter_layers", overrides)
