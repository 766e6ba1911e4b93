"""The arithmetic of LoRA and DoRA layers, as a PEFT layer variant.

It serves the plain path, the head, `generate`, and the layers that `fused_projections.py` cannot. It differs from
PEFT's in three ways. A and B stay fp32 and are cast for the matmul, so `lora_dtype` costs no precision in the update.
DoRA's norms come from rank-sized products, with no dense BA. And it reads the adapter's tensors without calling their
modules, which under ZeRO-3 makes one gather per layer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, LoraVariant, ParamWrapper
from torch import Tensor, nn
from torch.nn import functional

from shardtune.model.capabilities import add_capability, overridden
from shardtune.model.dtypes import cast
from shardtune.model.hf_compat import Override, custom_variant
from shardtune.model.quantization import dense_product, dense_weight, is_quantised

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
def _norms_of_all(weights: Sequence[Tensor], a: Tensor, b: Tensor, scaling: float, squares: Tensor) -> Tensor:
    """The norm of each row of W + sBA, in fp32, from ||W||^2 + 2s<W, BA> + s^2 ||BA||^2. `squares` is the first.

    All but the weights are stacked.
    """
    with torch.autocast(a.device.type, enabled=False):
        if a.is_cuda and weights[0].dtype == a.dtype != torch.float32:  # the same sums, without a copy of W
            cross = [torch.mm(weight, own, out_dtype=torch.float32) for weight, own in zip(weights, a.mT, strict=True)]
        else:
            pairs = zip(weights, a.float().mT.contiguous(), strict=True)
            cross = [torch.mm(cast(weight, torch.float32), own) for weight, own in pairs]
        a, b = a.float(), b.float()
        adapter_terms = torch.stack(cross).baddbmm_(b, a @ a.mT, beta=2 * scaling, alpha=scaling**2).mul_(b).sum(2)
        return adapter_terms.add_(squares).clamp_min_(0).sqrt_()


def row_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    return _norms_of_all([weight], a[None], b[None], scaling, _squared_norms(weight.detach()))[0]


class FusedLora(LoraVariant):
    def __init__(self, dtype: torch.dtype | None, stock: dict[str, Any]) -> None:
        self.dtype, self.stock = dtype, stock  # a dtype of None follows the forward pass; `stock` are PEFT's variants
        self._together: Sequence[Any] = ()  # while the weights are fixed: the layers whose norms come with this one's
        self._norms: Tensor | None = None
        self._squares: Tensor | None = None

    def fix_weights(self, together: Sequence[Any]) -> None:
        self._together, self._norms = together, None

    def run_stock(self, module: Any, method: str, *arguments: Any, **keywords: Any) -> None:
        """PEFT's own `merge` or `unmerge`. Both change the base weight, and with it DoRA's cached norms."""
        self._norms = self._squares = None
        with overridden([(module, "lora_variant", self.stock)]):
            getattr(type(module), method)(module, *arguments, **keywords)

    def _squares_of(self, module: Any, weight: Tensor) -> Tensor:
        if self._squares is None or module.get_base_layer().weight.requires_grad:
            self._squares = _squared_norms(weight.detach())
        return self._squares

    def norms(self, module: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """DoRA's row norms, given the layer's dense weight, and the dtype in which the forward pass uses A and B."""
        if self._norms is not None:
            return self._norms
        layers = self._together or [module]
        variants = [layer.lora_variant[ADAPTER] for layer in layers]
        weights = [weight if layer is module else dense_weight(layer.get_base_layer()) for layer in layers]
        with torch.no_grad():
            a, b = (torch.stack(part).to(dtype) for part in zip(*map(factors, layers), strict=True))
            squares = torch.stack([*map(FusedLora._squares_of, variants, layers, weights)])
        norms = _norms_of_all(weights, a, b, module.scaling[ADAPTER], squares).unbind()
        for variant, own in zip(variants, norms, strict=True) if self._together else ():
            variant._norms = own
        return norms[layers.index(module)]

    def forward(self, module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        """The layer's output, given `result`, that of its base."""
        a, b = factors(module)
        scaling = module.scaling[ADAPTER]
        dropout = dropout_of(module) if module.training else 0.0
        if dropout:
            x = module.lora_dropout[ADAPTER].forward(x)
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
        scale = magnitude(module) / self.norms(module, weight, dtype)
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

    def __init__(self, model: nn.Module, is_sharded: bool = False) -> None:
        """Layers of one shape compute theirs at once, unless the weights have to be gathered or dequantised first."""
        layers = [layer for layer in model.modules() if fused_variant(layer) and has_dora(layer)]
        self._layers: list[Any] = layers
        self._is_sharded = is_sharded

    def _kind(self, layer: Any) -> Any:
        if self._is_sharded or is_quantised(base := layer.get_base_layer()):
            return layer
        shapes = tuple(factor.shape for factor in factors(layer))
        return shapes, layer.scaling[ADAPTER], base.weight.dtype, base.weight.device

    @contextmanager
    def held(self) -> Iterator[None]:
        """No weight may change in here. Outside, no norm is kept, so none can go stale."""
        kinds: dict[Any, list[Any]] = {}
        variants = [(layer, variant) for layer in self._layers if (variant := fused_variant(layer))]
        for layer, variant in variants:
            variant.fix_weights(together := kinds.setdefault(self._kind(layer), []))
            together.append(layer)
        try:
            yield
        finally:
            for _, variant in variants:
                variant.fix_weights(())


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
