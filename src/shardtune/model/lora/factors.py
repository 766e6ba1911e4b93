"""Any PEFT LoRA layer (linear, embedding, convolution, stacked experts) seen as plain matrices, at any rank."""

import math
from fractions import Fraction
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn

from shardtune.errors import UserError
from shardtune.model.lora.layers import row_norms
from shardtune.model.quantization import dense_weight
from shardtune.shapes import whole_shape

KEEPS_BASE = ("true", "false", "gaussian", "orthogonal", "eva")  # of PEFT's init_lora_weights


class AdapterFactors:
    """The layer's effective weight is diag(scales) W + left @ right, as in `averaging.low_rank.LowRank`."""

    def __init__(self, layer: Any, adapter: str) -> None:
        self.adapter, self._layer = adapter, layer
        self._is_embedding = adapter in layer.lora_embedding_A
        if self._is_embedding:
            self.a, self.b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            self.a, self.b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        magnitudes = layer.lora_magnitude_vector
        self.magnitude = magnitudes[adapter].weight if adapter in magnitudes else None
        self.parameters = [self.a, self.b] + ([] if self.magnitude is None else [self.magnitude])
        # What `split` and `join` read of the frozen model, which ZeRO-3 must gather for them.
        self.frozen = [] if self.magnitude is None else [layer.get_base_layer().weight]
        self.rank: int = layer.r[adapter]
        self._experts = layer.num_experts if isinstance(layer, ParamWrapper) else 1
        self._scaling = layer.scaling[adapter]

    def obstacle(self) -> str | None:
        """Why the layer's effective weight cannot be written in that form, if it cannot."""
        variant = type(self._layer.lora_variant.get(self.adapter)).__name__
        if not variant.startswith(("NoneType", "FusedLora", "Dora")):
            return f"is a {variant}"
        if getattr(self._layer.get_base_layer(), "groups", 1) > 1:
            return "is a grouped convolution"
        if not all(parameter.requires_grad for parameter in self.parameters):
            return "trains only a part of its adapter"
        if any(parameter.requires_grad for parameter in self.frozen):
            return "trains its base weight under DoRA"
        return None

    def _base(self) -> Tensor:
        base = self._layer.get_base_layer()
        return base.weight.T if self._is_embedding else dense_weight(base).flatten(1)

    def split(self, a: Tensor, b: Tensor, magnitude: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Left, right and scales, for these values of `parameters`."""
        right = a.reshape(self._experts, self.rank, -1)
        left = b.reshape(len(b), self.rank, self._experts).permute(2, 0, 1) * self._scaling
        if magnitude is None:
            return left, right, torch.ones(len(b), device=b.device)
        scales = magnitude.flatten() / row_norms(self._base(), right[0], left[0], 1.0)
        return left * scales[:, None], right, scales

    def join(self, left: Tensor, right: Tensor, scales: Tensor) -> list[Tensor]:
        """The values of `parameters` that give this weight, at its rank and the layer's scaling."""
        if self.magnitude is not None:
            left = left / scales.where(scales != 0, 1)[:, None]
        a = right.reshape(-1, *whole_shape(self.a)[1:])
        b = (left / self._scaling).permute(1, 2, 0).reshape(len(scales), -1, *whole_shape(self.b)[2:])
        if self.magnitude is None:
            return [a.contiguous(), b.contiguous()]
        magnitude = scales * row_norms(self._base(), right[0], left[0], 1.0)
        return [a.contiguous(), b.contiguous(), magnitude.reshape(whole_shape(self.magnitude))]

    def change(self, left: Tensor, right: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The factors minus what PiSSA or OLoRA moved into them, which is a part of the base and was not learnt."""
        if (moved := getattr(self._layer, "moved_from_base", None)) is None:
            return left, right
        a, b = (factor.to(left.device)[None] for factor in moved)
        return torch.cat([left, -self._scaling * scales[:, None] * b], dim=2), torch.cat([right, a], dim=1)

    def record_growth(self, growth: Fraction) -> None:
        """Tell PEFT's layer that its tensors have grown."""
        self._layer.r[self.adapter] = int(self.rank * growth)
        self._layer.lora_alpha[self.adapter] *= _alpha_growth(growth, self._layer.use_rslora.get(self.adapter, False))


def trained_adapters(model: nn.Module) -> dict[str, AdapterFactors]:
    """The LoRA layers that are being trained, by name."""
    for module in model.modules():
        for config in vars(module).get("peft_config", {}).values():
            if (kind := config.peft_type.value) != "LORA":
                raise UserError(f"swa_space weights has an exact form for LoRA and DoRA, not for {kind}. Use factors.")
            if str(start := config.init_lora_weights).lower() not in KEEPS_BASE:
                raise UserError(
                    f"PEFT repeats the {start} initialisation on loading, at the adapter's rank, which swa_space "
                    "weights would raise. Use factors, or a recipe's init_weights."
                )
    found = {}
    for name, layer in model.named_modules():
        for adapter in layer.r if isinstance(layer, LoraLayer) else ():
            factors = AdapterFactors(layer, adapter)
            if any(parameter.requires_grad for parameter in factors.parameters):
                if obstacle := factors.obstacle() or (len(layer.active_adapters) > 1 and "has several active adapters"):
                    raise UserError(f"swa_space weights has no exact form for {name}, which {obstacle}. Use factors.")
                found[name] = factors
    return found


def _alpha_growth(growth: Fraction, use_rslora: bool) -> float:
    return math.sqrt(growth) if use_rslora else float(growth)


def grow_config(config: Any, growth: Fraction) -> None:
    """Multiply every rank of a `LoraConfig`. Alpha grows too, so that the scaling stays what it was."""

    def grown(alpha: float) -> float:
        alpha *= _alpha_growth(growth, config.use_rslora)
        return int(alpha) if alpha.is_integer() else alpha

    config.r, config.lora_alpha = int(config.r * growth), grown(config.lora_alpha)
    config.rank_pattern = {name: int(rank * growth) for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: grown(alpha) for name, alpha in config.alpha_pattern.items()}
    if isinstance(config.init_lora_weights, str) and config.init_lora_weights == "orthogonal":
        config.init_lora_weights = True  # PEFT runs it on loading, and it refuses an odd rank
