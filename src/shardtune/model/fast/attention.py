"""Causal attention over rows packed end to end, each attending to itself alone, and to the prefixes that it shares.

It is registered with Transformers' `AttentionInterface`. Its "mask" is a `RowMask`, made by the same call that would
build the stock mask. A model that works on its mask as a tensor, as sparse attention does, fails its proof.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardtune.console import say
from shardtune.model.dtypes import cast
from shardtune.model.fast.flash import Flash, can_flash
from shardtune.model.fast.row_layout import CurrentRows, RowLayout, positions
from shardtune.model.fast.tiles import Tile, Window, mask_of, tiles, two_way_tiles
from shardtune.model.hf_compat import Override, configs_in, custom_attention

_CPU_BLOCK, _ACCELERATOR_BLOCK = 256, 1024  # queries in one masked call


@dataclass(frozen=True)
class RowMask:
    layout: RowLayout
    window: Window | None

    def __getitem__(self, index: tuple[slice, ...]) -> "RowMask":
        """Gemma 4 cuts its masks to the positions whose logits are wanted, which in training are all."""
        if not all(part in (slice(None), slice(0, None)) for part in index):
            raise NotImplementedError("it indexes its attention mask")
        return self


def packed_attention(model: Any, current: CurrentRows) -> list[Override]:
    overrides = custom_attention(model, "shardtune_rows", _attention, _mask)
    overrides += [(config, "shardtune_rows", current) for config in configs_in(model)]
    # Llama 4 scales queries by their place in the pass. `_attention` does it by their position in the row.
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            overrides += [(module, "attn_temperature_tuning", False), (module, "shardtune_scales_queries", True)]
    return overrides


def _mask(config: Any, local_size: int | None = None, **_: Any) -> RowMask:
    is_chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return RowMask(config.shardtune_rows.layout, Window(local_size, is_chunked) if local_size else None)


def _attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: RowMask,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Returns [1, tokens, heads, head size]."""
    # Such an argument may choose among the keys only in rows that are longer than the proof's.
    if unknown := [name for name, given in others.items() if isinstance(given, Tensor) and name != "position_ids"]:
        raise NotImplementedError(f"its attention takes {unknown[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    layout, window = attention_mask.layout, attention_mask.window
    if getattr(module, "shardtune_scales_queries", False):
        own = layout.split.own_rows(layout.kept(positions)) if layout.split else layout.kept(positions)
        steps = torch.floor((own.float() + 1) / module.floor_scale)
        q = (q * (steps.log1p() * module.attn_scale + 1)[:, None, None]).to(q.dtype)
    return attend(q, k, v, layout, window, scale, dropout, softcap, s_aux).unsqueeze(0), None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: RowLayout,
    window: Window | None,
    scale: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Inputs and output are [tokens, heads, head size]. A sink is the score of one more key, whose value is 0."""
    q, k = cast(q, v.dtype), cast(k, v.dtype)  # fp32 rotary embeddings may have promoted them
    is_two_way = layout.two_way is not None and bool(window) in layout.two_way.with_window
    window = window if window and layout.longest_row > window.size else None
    size = max(q.shape[2], v.shape[2])
    is_flash = not dropout and softcap is None and can_flash(v, layout, window, size)

    def on_all_tokens(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """Tokens that attend both ways are computed again, which leaves all others to the causal kernels."""
        output = causally(q, k, v, sinks)
        if not (is_two_way and (each := layout.kept(two_way_tiles, window))):
            return output
        places = layout.kept(_two_way_places)
        again = _in_tiles(each, q.index_select(0, places), k, v, layout, window, scale, dropout, softcap, sinks)
        return output.index_copy(0, places, cast(again, output.dtype))

    def causally(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if not (is_flash and _flash_works(v.device, v.dtype, size)):
            return attend_with_masks(q, k, v, layout, window, scale, dropout, softcap, sinks)
        # Latent attention has smaller values than keys, and the kernels take one size.
        padded = (functional.pad(one, (0, size - one.shape[2])) if one.shape[2] < size else one for one in (q, k, v))
        output: Tensor = Flash.apply(*padded, layout, window, scale, sinks)
        return output[..., : v.shape[2]] if v.shape[2] < size else output

    return layout.split.by_heads(on_all_tokens, q, k, v, sinks) if layout.split else on_all_tokens(q, k, v, sinks)


def _two_way_places(layout: RowLayout) -> Tensor:
    return layout.index(layout.two_way.runs if layout.two_way else ())


def attend_with_masks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: RowLayout,
    window: Window | None,
    scale: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The fallback for any setting, dtype and device: one call for each tile."""
    each = layout.kept(tiles, window, _CPU_BLOCK if q.is_cpu else _ACCELERATOR_BLOCK)
    return _in_tiles(each, q, k, v, layout, window, scale, dropout, softcap, sinks)


def _in_tiles(
    each: Sequence[Tile],
    q: Tensor,  # of just these tiles
    k: Tensor,
    v: Tensor,
    layout: RowLayout,
    window: Window | None,
    scale: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def one_tile(tile: Tile, queries: Tensor, *whole: Tensor) -> Tensor:
        # With enable_gqa, fp32 and masked calls on a GPU would fall to the kernel that stores all scores.
        groups, mask = q.shape[1] // k.shape[1], mask_of(tile, layout, window, q.dtype)
        own = whole if tile.keys is None else [*map(tile.keys_of, whole)]
        repeated = (tensor.repeat_interleave(groups, dim=1) if groups > 1 else tensor for tensor in own)
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (queries, *repeated))
        if softcap is None and sinks is None:
            output = functional.scaled_dot_product_attention(
                queries, keys, values, mask, dropout, mask is None, scale=scale
            )
        else:
            output = functional.dropout(_weights(queries, keys, mask, scale, softcap, sinks), dropout) @ values
        return output.squeeze(0).transpose(0, 1)

    sizes = [tile.queries.stop - tile.queries.start for tile in each]
    own_keys = (tensor.split([*sizes, len(k) - len(q)]) for tensor in (k, v))  # for the tiles that need no mask
    sinks = None if sinks is None else sinks.clone()  # ZeRO-3 releases its own before a tile is computed again
    # A masked tile is computed again in the backward pass, so that no mask and no copy of a prefix is kept.
    return torch.cat(
        [
            one_tile(tile, *own) if tile.keys is None else checkpoint(one_tile, tile, own[0], k, v, use_reentrant=False)
            for tile, *own in zip(each, q.split(sizes), *own_keys, strict=False)
        ]
    )


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """[1, heads, queries, keys]. No public kernel caps its scores or takes sinks."""
    scores = q @ k.mT * scale if softcap is None else torch.tanh(q @ k.mT * (scale / softcap)) * softcap
    scores = scores + (scores.new_full(scores.shape[2:], -torch.inf).triu_(1) if mask is None else mask)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[None, :, None, None].expand(1, -1, q.shape[2], 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(q.dtype)


@cache
def _flash_works(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernels run here and agree with the masked computation, in the output and the gradients."""
    generator, nowhere = torch.Generator().manual_seed(0), torch.empty(0, device=device)
    joined, upstream = (torch.randn(40, heads, head_size, generator=generator).to(device, dtype) for heads in (8, 4))
    tree = RowLayout([(0, 15), (12, 4), (14, 3), (9, 5), (4, 3), (0, 6), (5, 4)], nowhere)
    trials = [(tree, None), (RowLayout([(0, 25), (0, 15)], nowhere), Window(4))]
    try:
        # Gradient checkpointing may be recording, and must not see this trial's tensors.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for layout, window in trials:
                results = []
                for function in (Flash.apply, attend_with_masks):
                    q, k, v = joined.clone().requires_grad_().split([4, 2, 2], 1)  # as the fused projections give them
                    output = function(q, k, v, layout, window, head_size**-0.5)
                    results.append((output, *torch.autograd.grad(output, (q, k, v), upstream)))
                torch.testing.assert_close(*results, atol=0.1, rtol=0.05)
    except (RuntimeError, AssertionError) as error:
        say(f"Attention runs row by row, since the FlashAttention kernel fails here: {str(error).splitlines()[0]}")
        return False
    return True
