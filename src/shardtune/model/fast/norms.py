"""RMSNorm with few operations and few saved tensors, for the classes that compute what Llama's or Gemma's do."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from shardtune.model.dtypes import cast
from shardtune.model.hf_compat import has_same_code


@lru_cache(16)
def _column(value: float, rows: int = 1) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([rows, 1], value, dtype=torch.float32, device="cpu")


class _CpuNorm(torch.autograd.Function):
    """For a CPU, which has no kernel for it. Weight normalisation has one, and the same gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        root = math.sqrt(x.shape[-1])
        lengths = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(_column(root * math.sqrt(epsilon)))
        ctx.save_for_backward(x, weight, lengths)
        normed = torch.addcdiv(_column(0.0), x, lengths, value=root)
        return normed if weight is None else normed.mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, lengths = ctx.saved_tensors
        root, of_weight = math.sqrt(x.shape[-1]), None
        if ctx.needs_input_grad[1]:
            of_weight = (upstream * x).flatten(0, -2).t().mv(root / lengths.flatten())
        of_normed = upstream if weight is None else upstream * weight
        # The operator takes the first dimension for the rows, and reads its inputs as if they were contiguous.
        rows = (tensor.contiguous().view(-1, x.shape[-1]) for tensor in (of_normed, x))
        of_x, _ = torch.ops.aten._weight_norm_interface_backward.default(
            *rows, _column(root, lengths.numel()), lengths.contiguous(), 0
        )
        return of_x.view(x.shape), of_weight, None


def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Computed in `dtype`, or in fp32 if the weight is trained."""
    if x.is_cpu and x.dtype == torch.float32:
        output: Tensor = _CpuNorm.apply(x, weight, epsilon)
        return output
    dtype = torch.float32 if weight is not None and weight.requires_grad else dtype
    with torch.autocast(x.device.type, enabled=False):
        weight = None if weight is None else cast(weight, dtype)
        return cast(functional.rms_norm(cast(x, dtype), x.shape[-1:], weight, epsilon), x.dtype)


def _epsilon(norm: Any) -> Any:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


_NORMS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    LlamaRMSNorm: lambda norm, x: _rms_norm(x, norm.weight, norm.variance_epsilon, x.dtype),
    GemmaRMSNorm: lambda norm, x: _rms_norm(x, 1 + norm.weight.float(), _epsilon(norm), torch.float32),
    Gemma4RMSNorm: lambda norm, x: _rms_norm(x, getattr(norm, "weight", None), _epsilon(norm), torch.float32),
}


@cache
def fused_norm(kind: Any) -> Callable[[Any, Tensor], Tensor] | None:
    """The forward pass for a module of this class, if it is a known norm."""
    return next((fused for known, fused in _NORMS.items() if has_same_code(kind, known)), None)
