"""Causal attention over rows packed end to end, each attending to itself alone.

It is registered with Transformers' `AttentionInterface`. Its "mask" is only the layer's sliding window, taken from the
same call that would build the stock mask, and the rows' lengths arrive as the keyword `row_lengths`.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from shardtune.console import say

_NAME = "shardtune_rows"


def use_row_attention(model: Any) -> None:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _window)
    model.set_attn_implementation(_NAME)
    # PEFT copies the modules that it trains whole, each with a config of its own, which that call does not reach.
    for module in model.get_decoder().modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._attn_implementation = _NAME


def _window(local_size: int | None = None, **_: Any) -> int | None:
    return local_size


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: int | None,
    *,
    row_lengths: tuple[int, ...],
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # fp32 rotary tables promote these two
    if not dropout and softcap is None and _kernel_works(value.device, value.dtype, value.shape[-1]):
        return attend_in_one_kernel(query, key, value, row_lengths, attention_mask, scale), None
    return attend_row_by_row(query, key, value, row_lengths, attention_mask, scale, dropout, softcap), None


def attend_row_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Sequence[int],
    window: int | None,
    scale: float,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    if groups > 1:  # with enable_gqa, fp32 and masked calls on a GPU would fall to the kernel that stores all scores
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    outputs = []
    for q, k, v in zip(*(tensor.split(list(lengths), dim=2) for tensor in (query, key, value)), strict=True):
        length = q.shape[2]
        if softcap is not None:  # no fused kernel caps its scores
            scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap
            scores = scores.masked_fill(~_visible(length, window, q.device), -torch.inf)
            output = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), dropout) @ v
        else:
            mask = _visible(length, window, q.device) if window and length > window else None
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=mask is None, scale=scale
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _visible(length: int, window: int | None, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - (window or length))


def attend_in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, lengths: tuple[int, ...], window: int | None, scale: float
) -> Tensor:
    """The same through torch's variable-length FlashAttention kernel. CUDA only."""
    edges, longest = _row_edges(lengths, query.device), max(lengths)
    q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    reach = (window - 1 if window and longest > window else -1, 0)
    output = varlen_attn(q, k, v, edges, edges, longest, longest, scale=scale, window_size=reach, enable_gqa=True)
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)


@lru_cache(maxsize=1)  # every layer of a forward pass asks for the same
def _row_edges(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


@cache
def _kernel_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here and agrees with the row-by-row computation, in its output and its gradient."""
    if device.type != "cuda" or dtype == torch.float32:
        return False
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, heads, 40, head_size, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    try:
        # Gradient checkpointing may be recording, and must not see this trial's tensors.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for window in (None, 4):
                results = []
                for attend in (attend_in_one_kernel, attend_row_by_row):
                    q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
                    output = attend(q, k, v, (25, 15), window, head_size**-0.5)
                    results.append((output, *torch.autograd.grad(output.sum(), (q, k, v))))
                torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
    except (RuntimeError, AssertionError) as error:
        say(f"Attention runs row by row, since the variable-length kernel fails here: {str(error).splitlines()[0]}")
        return False
    return True
