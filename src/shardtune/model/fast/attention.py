"""Causal attention over rows packed end to end, each attending to itself alone, and to its prefix if that is shared.

It is registered with Transformers' `AttentionInterface`. Its "mask" is only the layer's sliding window, taken from the
same call that would build the stock mask, and the rows' boundaries arrive as the keyword `row_layout`.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardtune.console import say
from shardtune.model.fast.flash import Flash, can_flash
from shardtune.model.fast.row_layout import RowLayout
from shardtune.model.hf_compat import Override, custom_attention


def packed_attention(model: Any) -> list[Override]:
    return custom_attention(model.get_decoder(), "shardtune_rows", _attention, lambda local_size=None, **_: local_size)


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: int | None,  # the sliding window
    *,
    row_layout: RowLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(q, k, v, row_layout, attention_mask, scale, dropout, softcap).unsqueeze(0), None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: RowLayout,
    window: int | None,
    scale: float,
    dropout: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Inputs and output are [tokens, heads, head size]."""
    q, k = q.to(v.dtype), k.to(v.dtype)  # fp32 rotary embeddings may have promoted them
    window = window if window and layout.longest_row > window else None
    if not dropout and softcap is None and can_flash(v, layout, window) and _flash_works(v.device, v.dtype, v.shape[2]):
        output: Tensor = Flash.apply(q, k, v, layout, window, scale)
        return output
    return attend_with_masks(q, k, v, layout, window, scale, dropout=dropout, softcap=softcap)


def attend_with_masks(
    q: Tensor, k: Tensor, v: Tensor, layout: RowLayout, window: int | None, scale: float, **settings: Any
) -> Tensor:
    """The fallback for any window, soft cap, dropout, dtype and device: one call for each segment and bundle."""
    sizes = [*layout.segments, *(sum(lengths) for _, lengths in layout.bundles)]
    # With enable_gqa, fp32 and masked calls on a GPU would fall to the kernel that stores all scores.
    groups = q.shape[1] // k.shape[1]
    k, v = (tensor.repeat_interleave(groups, dim=1) if groups > 1 else tensor for tensor in (k, v))
    queries, keys, values = (tensor.transpose(0, 1)[None].split(sizes, dim=2) for tensor in (q, k, v))
    outputs = []
    for number, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        mask = None
        if (bundle := number - len(layout.segments)) >= 0:
            prefix, lengths = layout.bundles[bundle]
            k, v = torch.cat([keys[prefix], k], dim=2), torch.cat([values[prefix], v], dim=2)
            mask = layout.mask(layout.segments[prefix], lengths, window, q)
        elif settings.get("softcap") is not None or (window and q.shape[2] > window):
            mask = layout.mask(0, (q.shape[2],), window, q)
        outputs.append(_attend(q, k, v, mask, scale, **settings))
    return torch.cat(outputs, dim=1).squeeze(0)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float = 0, softcap: float | None = None
) -> Tensor:
    """`mask` is added to the scores. Without one, attention is causal."""
    if softcap is None:
        output = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
    else:  # no fused kernel caps its scores
        assert mask is not None
        scores = torch.tanh(q @ k.mT * (scale / softcap)) * softcap + mask
        output = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(v.dtype), dropout) @ v
    return output.transpose(1, 2)


@cache
def _flash_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernels run here and agree with the masked computation, in the output and the gradients."""
    generator, nowhere = torch.Generator().manual_seed(0), torch.empty(0, device=device)
    inputs = [torch.randn(40, heads, head_size, generator=generator).to(device, dtype) for heads in (4, 2, 2)]
    trials = [(RowLayout((15, 5), [(0, (8, 12))], nowhere), None), (RowLayout((25, 15), [], nowhere), 4)]
    try:
        # Gradient checkpointing may be recording, and must not see this trial's tensors.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for layout, window in (trial for trial in trials if can_flash(inputs[0], *trial)):
                results = []
                for function in (Flash.apply, attend_with_masks):
                    q, k, v = (tensor.clone().requires_grad_() for tensor in inputs)
                    output = function(q, k, v, layout, window, head_size**-0.5)
                    results.append((output, *torch.autograd.grad(output, (q, k, v), inputs[0])))
                torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
    except (RuntimeError, AssertionError) as error:
        say(f"Attention runs row by row, since the FlashAttention kernel fails here: {str(error).splitlines()[0]}")
        return False
    return True
