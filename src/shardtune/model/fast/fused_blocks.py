"""Fused forward passes for a decoder layer's attention, MLP and norms. A module of an unknown class stays as it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import LoraLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import LlamaMLP

from shardtune.errors import UserError
from shardtune.model.capabilities import Overrides, add_capability, overridden
from shardtune.model.fast.attention import RowMask, attend
from shardtune.model.fast.compiled import compiled_gating, compiled_rotate
from shardtune.model.fast.fused_projections import Projections, can_project
from shardtune.model.fast.gated_mlp import GELU_TANH, SILU, GatedMlp
from shardtune.model.fast.norms import fused_norm
from shardtune.model.fast.rotary import Rotate, Rotation, rotate, rotated, rotated_projections
from shardtune.model.fast.row_layout import CurrentRows
from shardtune.model.fast.tiled_mlp import in_tiles
from shardtune.model.hf_compat import Override, has_same_code
from shardtune.model.lora.dropout import narrowed
from shardtune.model.lora.layers import fused_variant, is_applied
from shardtune.model.towers import text_modules

# Attention is known by its class's name, and MLPs and norms by their code. Their structure would not be enough, even
# with the proof: a class may clip values that are larger than any in the miniature.
_GEMMAS = ("Gemma", "Gemma2", "Gemma3")
_LLAMAS = ("Granite", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3")
_COMPILED_FOR = "shardtune_compiled_for"
Target = tuple[torch.dtype, torch.device]
_ACTIVATIONS = {"SiLU": SILU, "SiLUActivation": SILU, "GELUTanh": GELU_TANH}


def _attention(
    module: Any,
    qkv: Projections,
    out: Projections,
    rotate: Rotate,
    hidden_states: Tensor,  # [1, tokens, hidden size]
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: RowMask,
    **_: Any,
) -> tuple[Tensor, None]:
    layout, use_rope = attention_mask.layout, getattr(module, "use_rope", True)
    rotation = layout.kept(Rotation.of, rotate, *position_embeddings)
    if use_rope and not hasattr(module, "q_norm"):
        q, k, v = rotated_projections(qkv, rotation, hidden_states)
    else:
        q, k, v = (part.unflatten(1, (-1, module.head_dim)) for part in qkv.split(qkv(hidden_states)))
        if hasattr(module, "q_norm"):  # as a view, the values would keep the queries and keys of before the norms
            q, k, v = module.q_norm(q.contiguous()), module.k_norm(k.contiguous()), v.contiguous()
        q, k = rotated(rotation, q, k) if use_rope else (q, k)
    dropout = module.attention_dropout if module.training else 0.0
    # Gemma 3 stores a soft cap too, and does not apply it.
    softcap = module.attn_logit_softcapping if type(module).__name__ == "Gemma2Attention" else None
    attended = attend(q, k, v, layout, attention_mask.window, module.scaling, dropout, softcap)
    return out(attended.flatten(1)).unsqueeze(0), None


def _per_token(fused: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return (output := fused(x)).view(*x.shape[:-1], output.shape[1])


def _last_layer(layer: Any, current: CurrentRows, *arguments: Any, **keywords: Any) -> Any:
    """Nothing attends to the last layer's output, so its MLP runs only on the positions that the head reads."""
    mlp, read = layer.mlp.forward, current.layout.read

    def forward(x: Tensor) -> Any:
        with narrowed(read):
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
    are_untied = len([*module.parameters()]) == len([*module.named_parameters(remove_duplicate=False)])
    return [children[name] for name in names] if can_fuse and are_untied else []


def _fuse(layer: Any, block: Any, dtype: torch.dtype, compiled_for: Target | None) -> tuple[Any, list[Any]]:
    """The fused forward pass of an attention or an MLP, and the linear layers that it replaces. It may have none."""
    if _is(block, (*_LLAMAS, *_GEMMAS), "Attention"):
        if linears := _linears(block, ("q_proj", "k_proj", "v_proj", "o_proj"), ("q_norm", "k_norm"), dtype):
            rotating = compiled_rotate(*compiled_for) if compiled_for else rotate
            return partial(_attention, block, Projections(*linears[:3]), Projections(linears[3]), rotating), linears
    elif has_same_code(type(block), LlamaMLP):
        linears = _linears(block, ("gate_proj", "up_proj", "down_proj"), ("act_fn",), dtype)
        if linears and (activation := _ACTIVATIONS.get(type(block.act_fn).__name__)):
            gating = compiled_gating(activation, *compiled_for) if compiled_for else activation
            mlp = GatedMlp(linears[0], linears[1], linears[2], gating)
            return partial(_per_token, partial(in_tiles, mlp, layer)), linears
    return None, []


def _layers(model: Any) -> list[Any]:
    return [module for module in text_modules(model).values() if isinstance(module, GradientCheckpointingLayer)]


def compiling(model: Any, dtype: torch.dtype, device: torch.device) -> AbstractContextManager[None]:
    """An objective that is made in here for this Transformers model gets compiled kernels in its fused blocks."""
    return overridden([(model, _COMPILED_FOR, (dtype, device))])


def fused_blocks(model: Any, _: CurrentRows) -> list[Override]:
    dtype, overrides, replaced = model.dtype, [], set[Any]()
    compiled_for = getattr(model, _COMPILED_FOR, None)
    for layer in _layers(model):
        for block in layer.children():
            forward, linears = _fuse(layer, block, dtype, compiled_for)
            if forward:
                overrides.append(_with_stock_fallback(block, forward))
                replaced.update(linears)
                for name in ("fused_blocks", "torch_compile") if compiled_for else ("fused_blocks",):
                    add_capability(layer, name)
    for module in text_modules(model).values():
        if module is model.get_output_embeddings():  # the chunked loss computes it
            continue
        if isinstance(module, LoraLayer) and module not in replaced and can_project(module, dtype):
            overrides.append(_with_stock_fallback(module, partial(_per_token, Projections(module))))
        elif norm := fused_norm(module.__class__):
            overrides.append((module, "forward", partial(norm, module)))
    return overrides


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
        norms=any(fused_norm(child.__class__) for child in children),
        mlps=any(has_same_code(type(child), LlamaMLP) for child in children),
        everything=bool(blocks) and fused.issuperset(blocks),
    )


def trimmed_last_mlp(model: Any, current: CurrentRows) -> list[Override]:
    last = next(reversed(_layers(model)), None)
    # Not for a layer or an MLP among PEFT's `modules_to_save`, which is wrapped.
    is_wrapped = any(last in one.modules() for one in model.modules() if isinstance(one, ModulesToSaveWrapper))
    holds = not is_wrapped and type(getattr(last, "mlp", None)).__module__.startswith("transformers")
    return [(last, "forward", partial(_last_layer, last, current))] if holds else []
