"""Causal attention over rows packed end to end, each attending to itself alone, and to its prefix if that is shared.

It is registered with Transformers' `AttentionInterface`. Its "mask" is only the layer's sliding window, taken from the
same call that would build the stock mask, and the rows' places arrive as the keyword `row_layout`.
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


class RowLayout:
    """Whole segments, then bundles: the number of the segment that is a prefix, and the lengths of what follows it."""

    def __init__(self, segments: tuple[int, ...], bundles: Sequence[tuple[int, tuple[int, ...]]]) -> None:
        self.segments, self.bundles = segments, bundles
        self._masks: dict[Any, Tensor] = {}

    def mask(self, number: int, window: int | None, like: Tensor) -> Tensor:
        """To add to a bundle's scores [its tokens, the prefix's and its own]. All layers share it."""
        if (key := (number, window, like.dtype)) not in self._masks:
            prefix, lengths = self.bundles[number]
            length = self.segments[prefix]
            spans = [torch.arange(length), *(torch.arange(length, length + own) for own in lengths)]
            positions = torch.cat(spans).to(like.device)
            owners = torch.repeat_interleave(torch.tensor([length, *lengths])).to(like.device)
            own = positions[length:, None]
            visible = ((owners == 0) | (owners == owners[length:, None])) & (positions <= own)
            if window:
                visible &= positions > own - window
            self._masks[key] = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        return self._masks[key]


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
    row_layout: RowLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # fp32 rotary tables promote these two
    window, segments = attention_mask, row_layout.segments
    sizes = [sum(segments), *(sum(lengths) for _, lengths in row_layout.bundles)]
    (q, k, v), *bundles = zip(*(t.split(sizes, dim=2) if sizes[1:] else [t] for t in (query, key, value)), strict=True)
    if not dropout and softcap is None and _kernel_works(value.device, value.dtype, value.shape[-1]):
        outputs = [attend_in_one_kernel(q, k, v, segments, window, scale)]
    else:
        outputs = [attend_row_by_row(q, k, v, segments, window, scale, dropout, softcap)]
    if not bundles:
        return outputs[0], None
    prefixes = [tensor.split(list(segments), dim=2) for tensor in (k, v)]
    for number, (q, *own) in enumerate(bundles):
        prefix = row_layout.bundles[number][0]
        k, v = (_per_head(torch.cat([p[prefix], rest], dim=2), q) for p, rest in zip(prefixes, own, strict=True))
        outputs.append(_attend(q, k, v, row_layout.mask(number, window, q), scale, dropout, softcap))
    return torch.cat(outputs, dim=1), None


def _per_head(tensor: Tensor, query: Tensor) -> Tensor:
    """With enable_gqa, fp32 and masked calls on a GPU would fall to the kernel that stores all scores."""
    groups = query.shape[1] // tensor.shape[1]
    return tensor.repeat_interleave(groups, dim=1) if groups > 1 else tensor


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    """`mask` says what is visible, or is added to the scores. Without one, attention is causal."""
    if softcap is None:
        output = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
    else:  # no fused kernel caps its scores
        assert mask is not None
        scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        output = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), dropout) @ v
    return output.transpose(1, 2)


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
    tensors, outputs = (query, _per_head(key, query), _per_head(value, query)), []
    for q, k, v in zip(*(tensor.split(list(lengths), dim=2) for tensor in tensors), strict=True):
        needs_mask = softcap is not None or (window and q.shape[2] > window)
        mask = _visible(q.shape[2], window, q.device) if needs_mask else None
        outputs.append(_attend(q, k, v, mask, scale, dropout, softcap))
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
