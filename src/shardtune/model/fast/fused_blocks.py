"""Leaner forward passes for the parts of a decoder layer. A part that is not of a known form stays as it is."""

from functools import cache
from typing import Any

import torch
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.model.fast.attention import attend
from shardtune.model.fast.fused_projections import GELU_TANH, SILU, GatedMlp, Projections, can_project
from shardtune.model.fast.row_layout import RowLayout

# Transformers' class names, less their ending. `tests/model/test_fast_path.py` compares each with its own forward pass.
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


class _Attention:
    def forward(
        self: Any,
        hidden_states: Tensor,  # [1, tokens, hidden size]
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: int | None,
        *,
        row_layout: RowLayout,
        **_: Any,
    ) -> tuple[Tensor, None]:
        q, k, v = (part.unflatten(1, (-1, self.head_dim)) for part in self.inward(hidden_states.squeeze(0)))
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        if getattr(self, "use_rope", True):
            cos, sin = (table.transpose(0, 1) for table in position_embeddings)
            q, k = (_Rotation.apply(part, cos, sin[..., : self.head_dim // 2]) for part in (q, k))
        dropout = self.attention_dropout if self.training else 0.0
        # Gemma 3 stores a cap too, and does not apply it.
        softcap = self.attn_logit_softcapping if type(self).__name__ == "Gemma2Attention" else None
        (output,) = self.outward(attend(q, k, v, row_layout, attention_mask, self.scaling, dropout, softcap).flatten(1))
        return output.unsqueeze(0), None


class _Rows:
    """A module that works on each token alone, through `lean`."""

    def forward(self: Any, x: Tensor) -> Tensor:
        output = self.lean(x.flatten(0, -2))
        output = output[0] if isinstance(output, tuple) else output
        return output.unflatten(0, x.shape[:-1])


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


class _Norm:
    def forward(self: Any, x: Tensor) -> Tensor:
        if x.device.type == "cpu" and x.dtype == torch.float32:
            output: Tensor = _FrozenNorm.apply(x, self.weight, self.variance_epsilon)
            return output
        with torch.autocast(x.device.type, enabled=False):
            return functional.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.variance_epsilon)


class _GemmaNorm:
    def forward(self: Any, x: Tensor) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], 1 + self.weight.float(), self.eps).to(x.dtype)


class _LastLayer:
    def forward(self: Any, *arguments: Any, row_layout: RowLayout, **keywords: Any) -> Any:
        self.mlp.read = row_layout.read  # here, so that gradient checkpointing sets it again
        return super().forward(*arguments, row_layout=row_layout, **keywords)  # type: ignore[misc]


class _LastMlp:
    """No later token attends to the last layer's output, so it is needed only where the head reads it."""

    def forward(self: Any, x: Tensor) -> Tensor:
        output: Tensor = super().forward(x.index_select(1, self.read))  # type: ignore[misc]
        return output.new_zeros(x.shape).index_copy_(1, self.read, output)


@cache
def _mixed(form: type, kind: type) -> type:
    return type(kind.__name__, (form, kind), {})


def _give(module: Any, form: type, **parts: Any) -> None:
    module.__class__ = _mixed(form, module.__class__)
    vars(module).update(parts)


def _is(module: Any, families: tuple[str, ...], ending: str) -> bool:
    return type(module).__name__ in (family + ending for family in families)


def _has_only(module: nn.Module, linear: tuple[str, ...], others: tuple[str, ...], dtype: torch.dtype) -> bool:
    children = dict(module.named_children())
    return children.keys() - others == set(linear) and all(can_project(children[name], dtype) for name in linear)


def use_fused_blocks(decoder: nn.Module, dtype: torch.dtype) -> bool:
    """Switch over whatever can be. Returns whether that was every layer's attention and MLP.

    Each layer lists the tensors that its parts now read directly. ZeRO-3 gathers those `borrowed_parameters` when
    the layer is called, in one collective.
    """
    layers: list[Any] = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        linears = [linear for part in layer.children() for linear in _use_lean_part(part, dtype)]
        layer.borrowed_parameters = [parameter for linear in linears for parameter in linear.parameters()]
    for module in decoder.modules():
        if isinstance(module, LoraLayer) and can_project(module, dtype):
            _give(module, _Rows, lean=Projections(module))
        elif _is(module, (*_LLAMAS, *_GEMMAS, "Phi3"), "RMSNorm") and not module.weight.requires_grad:
            _give(module, _GemmaNorm if _is(module, _GEMMAS, "RMSNorm") else _Norm)
    # A layer or an MLP that PEFT trains whole is wrapped, and has no child of this name or form.
    last = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))[-1]
    if last in layers and type(last.mlp).__module__.startswith(("transformers.", __name__)):
        _give(last, _LastLayer)
        _give(last.mlp, _LastMlp)
    return all(
        isinstance(getattr(layer, "self_attn", None), _Attention) and isinstance(layer.mlp, _Rows) for layer in layers
    )


def _use_lean_part(part: Any, dtype: torch.dtype) -> list[nn.Module]:
    """Returns the linear layers that it no longer calls."""
    names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")
    if _is(part, (*_LLAMAS, *_GEMMAS), "Attention") and _has_only(part, names, ("q_norm", "k_norm"), dtype):
        _give(
            part,
            _Attention,
            inward=Projections(part.q_proj, part.k_proj, part.v_proj),
            outward=Projections(part.o_proj),
        )
        return [getattr(part, name) for name in names]
    names = ("gate_proj", "up_proj", "down_proj")
    is_gated = _is(part, (*_LLAMAS, *_GEMMAS, "Cohere", "Cohere2", "Olmo2"), "MLP")
    if (
        is_gated
        and _has_only(part, names, ("act_fn",), dtype)
        and (act := _ACTIVATIONS.get(type(part.act_fn).__name__))
    ):
        _give(part, _Rows, lean=GatedMlp(part.gate_proj, part.up_proj, part.down_proj, act))
        return [getattr(part, name) for name in names]
    return []
