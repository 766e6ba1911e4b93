"""Fused forward passes for a decoder layer's attention, MLP and norms. A module of an unknown class stays as it is."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from shardtune.errors import UserError
from shardtune.model.capabilities import Overrides, add_capability
from shardtune.model.fast.attention import RowMask, attend
from shardtune.model.fast.fused_projections import GELU_TANH, SILU, GatedMlp, Projections, can_project
from shardtune.model.fast.row_layout import CurrentRows
from shardtune.model.hf_compat import Override, has_same_code
from shardtune.model.lora.layers import fused_variant, is_applied
from shardtune.model.towers import text_modules

# Attention is known by its class's name, and MLPs and norms by their code. Their structure would not be enough, even
# with the proof: a class may clip values that are larger than any in the miniature.
_GEMMAS = ("Gemma", "Gemma2", "Gemma3")
_LLAMAS = ("Granite", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3")
_ACTIVATIONS = {"SiLU": SILU, "SiLUActivation": SILU, "GELUTanh": GELU_TANH}


class _Rotation(torch.autograd.Function):
    """The rotary embedding of [tokens, heads, size]. Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(upstream, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`sin` is one of the table's two equal halves."""
    output = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), output.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return output


def _attention(
    module: Any,
    qkv: Projections,
    out: Projections,
    hidden_states: Tensor,  # [1, tokens, hidden size]
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: RowMask,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (part.unflatten(1, (-1, module.head_dim)) for part in qkv(hidden_states.squeeze(0)))
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    if getattr(module, "use_rope", True):
        cos, sin = (table.transpose(0, 1) for table in position_embeddings)
        q, k = (_Rotation.apply(part, cos, sin[..., : module.head_dim // 2]) for part in (q, k))
    dropout = module.attention_dropout if module.training else 0.0
    # Gemma 3 stores a soft cap too, and does not apply it.
    softcap = module.attn_logit_softcapping if type(module).__name__ == "Gemma2Attention" else None
    (output,) = out(
        attend(q, k, v, attention_mask.layout, attention_mask.window, module.scaling, dropout, softcap).flatten(1)
    )
    return output.unsqueeze(0), None


def _per_token(fused: Projections | GatedMlp, x: Tensor) -> Tensor:
    output = fused(x.flatten(0, -2))
    return (output[0] if isinstance(output, tuple) else output).unflatten(0, x.shape[:-1])


class _FrozenNorm(torch.autograd.Function):
    """RMSNorm in fewer passes than autograd's, for a CPU, which has no fused kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = x.square()
        scale = squares.mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale, out=squares).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        gradient = (upstream * weight).mul_(scale)
        along = torch.linalg.vecdot(gradient, x).unsqueeze(-1).mul_(scale.square())
        return gradient.addcmul_(x, along, value=-1 / x.shape[-1]), None, None


def _rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Computed in `dtype`."""
    if x.device.type == "cpu" and x.dtype == torch.float32:
        return _FrozenNorm.apply(x, x.new_ones(()) if weight is None else weight, epsilon)
    with torch.autocast(x.device.type, enabled=False):
        weight = None if weight is None else weight.to(dtype)
        return functional.rms_norm(x.to(dtype), x.shape[-1:], weight, epsilon).to(x.dtype)


_NORMS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    LlamaRMSNorm: lambda norm, x: _rms_norm(x, norm.weight, norm.variance_epsilon, x.dtype),
    GemmaRMSNorm: lambda norm, x: _rms_norm(x, 1 + norm.weight.float(), _epsilon(norm), torch.float32),
    Gemma4RMSNorm: lambda norm, x: _rms_norm(x, getattr(norm, "weight", None), _epsilon(norm), torch.float32),
}


def _epsilon(norm: Any) -> Any:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def _last_layer(layer: Any, current: CurrentRows, *arguments: Any, **keywords: Any) -> Any:
    """Nothing attends to the last layer's output, so its MLP runs only on the positions that the head reads."""
    mlp, read = layer.mlp.forward, current.layout.read

    def forward(x: Tensor) -> Any:
        found = mlp(x.index_select(1, read))
        output = found[0] if isinstance(found, tuple) else found  # experts may come with their router's scores
        output = output.new_zeros(x.shape).index_copy_(1, read, output)
        return (output, *found[1:]) if isinstance(found, tuple) else output

    with Overrides(layer, [(layer.mlp, "forward", forward)]).applied():
        return type(layer).forward(layer, *arguments, **keywords)


def _with_stock_fallback(module: Any, fused: Callable[..., Any]) -> Override:
    """The fused code always adds the adapters, so the module's own runs while they are disabled or merged."""
    adapters: list[Any] = [layer for layer in module.modules() if fused_variant(layer)]

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if all(map(is_applied, adapters)):
            return fused(*arguments, **keywords)
        if module.training and torch.is_grad_enabled() and any(layer.merged for layer in adapters):
            raise UserError("The adapter was merged into the base weights, so it cannot be trained any further.")
        return type(module).forward(module, *arguments, **keywords)

    return module, "forward", forward


def _is(module: Any, families: tuple[str, ...], suffix: str) -> bool:
    return type(module).__name__ in (family + suffix for family in families)


def _linears(module: nn.Module, names: tuple[str, ...], others: tuple[str, ...], dtype: torch.dtype) -> list[Any]:
    """The children of these names, if all can be fused and the module has no more than these and `others`."""
    children = dict(module.named_children())
    can_fuse = children.keys() - others == set(names) and all(can_project(children[name], dtype) for name in names)
    return [children[name] for name in names] if can_fuse else []


def _fuse(block: Any, dtype: torch.dtype) -> tuple[Any, list[Any]]:
    """The fused forward pass of an attention or an MLP, and the linear layers that it replaces. It may have none."""
    if _is(block, (*_LLAMAS, *_GEMMAS), "Attention"):
        if linears := _linears(block, ("q_proj", "k_proj", "v_proj", "o_proj"), ("q_norm", "k_norm"), dtype):
            return partial(_attention, block, Projections(*linears[:3]), Projections(linears[3])), linears
    elif has_same_code(type(block), LlamaMLP):
        linears = _linears(block, ("gate_proj", "up_proj", "down_proj"), ("act_fn",), dtype)
        if linears and (activation := _ACTIVATIONS.get(type(block.act_fn).__name__)):
            return partial(_per_token, GatedMlp(linears[0], linears[1], linears[2], activation)), linears
    return None, []


def _layers(model: Any) -> list[Any]:
    return [module for module in text_modules(model).values() if isinstance(module, GradientCheckpointingLayer)]


def fused_blocks(model: Any, _: CurrentRows) -> list[Override]:
    dtype, overrides, replaced = model.dtype, [], set[Any]()
    for layer in _layers(model):
        borrowed = []
        for block in layer.children():
            forward, linears = _fuse(block, dtype)
            overrides += [_with_stock_fallback(block, forward)] if forward else []
            borrowed += [parameter for linear in linears for parameter in linear.parameters()]
            replaced.update(linears)
        if borrowed:  # ZeRO-3 gathers these when the layer is called, in one collective
            add_capability(layer, "fused_blocks", [(layer, "borrowed_parameters", borrowed)])
    for module in text_modules(model).values():
        if module is model.get_output_embeddings():  # the chunked loss computes it
            continue
        if isinstance(module, LoraLayer) and module not in replaced and can_project(module, dtype):
            overrides.append(_with_stock_fallback(module, partial(_per_token, Projections(module))))
        elif (norm := _fused_norm(module.__class__)) and not any(p.requires_grad for p in module.parameters()):
            overrides.append((module, "forward", partial(norm, module)))
    return overrides


@cache
def _fused_norm(kind: Any) -> Callable[[Any, Tensor], Tensor] | None:
    return next((fused for known, fused in _NORMS.items() if has_same_code(kind, known)), None)


class Fused(NamedTuple):
    """Which parts of a model's layers are."""

    norms: bool = False
    mlps: bool = False  # the dense ones
    everything: bool = False


def fused_parts(model: Any, overrides: list[Override]) -> Fused:
    fused = {owner for owner, name, _ in overrides if name == "forward"}
    children = [child for layer in _layers(model) for child in layer.children() if child in fused]
    blocks = [getattr(layer, name, None) for layer in _layers(model) for name in ("self_attn", "mlp")]
    return Fused(
        norms=any(_fused_norm(child.__class__) for child in children),
        mlps=any(has_same_code(type(child), LlamaMLP) for child in children),
        everything=bool(blocks) and fused.issuperset(blocks),
    )


def trimmed_last_mlp(model: Any, current: CurrentRows) -> list[Override]:
    last = next(reversed(_layers(model)), None)
    # Not for a layer or an MLP among PEFT's `modules_to_save`, which is wrapped.
    is_wrapped = any(last in one.modules() for one in model.modules() if isinstance(one, ModulesToSaveWrapper))
    holds = not is_wrapped and type(getattr(last, "mlp", None)).__module__.startswith("transformers")
    return [(last, "forward", partial(_last_layer, last, current))] if holds else []
