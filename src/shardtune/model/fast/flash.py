"""Attention over packed rows through torch's FlashAttention kernels, with no mask and no copy of a prefix.

A row that shares a prefix attends twice: causally to its own tokens, and in full to the prefix. The two results are
weighted by their softmax denominators. Given the joint output and denominator, each kernel's backward pass is exact.
A sink is a third term of the denominator. The public functions hide the denominator, so this calls the operators;
`attention.py` checks them before use.
"""

from typing import Any

import torch
from torch import Tensor

from shardtune.model.fast.row_layout import RowLayout, Spans, Tile, Window, window_tiles

_aten = torch.ops.aten
_cpu_forward = _aten._scaled_dot_product_flash_attention_for_cpu
_cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
_CPU_BLOCK = 192  # queries in one call under a window. Each also computes about as many scores that the mask drops.
_LARGEST_CUDA_HEAD = 256


class _Cuda:
    """One launch for all spans. Tensors are [tokens, heads, size], and the log of the denominator [heads, tokens]."""

    def __init__(self, spans: Spans, window: int | None, scale: float) -> None:
        self._spans = (*spans.edges, max(spans.queries), max(spans.keys), 0.0, spans.is_causal)
        self._settings = {
            "scale": scale,
            **({"window_size_left": window - 1, "window_size_right": 0} if window else {}),
        }

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums, *self._state, _ = _aten._flash_attention_forward.default(
            *inputs, *self._spans, False, **self._settings
        )
        return output, log_sums

    def backward(self, *tensors: Tensor) -> list[Tensor]:
        contiguous = (tensor.contiguous() for tensor in tensors)
        return list(_aten._flash_attention_backward.default(*contiguous, *self._spans, *self._state, **self._settings))


class _Cpu:
    """The same, a span at a time and with no window."""

    def __init__(self, spans: Spans, window: int | None, scale: float) -> None:
        assert not window
        self._spans, self._scale = spans, scale

    def _each(self, operator: Any, tensors: list[tuple[Tensor, Any]]) -> list[Tensor]:
        pieces = zip(*(_batched(tensor).split(lengths, dim=2) for tensor, lengths in tensors), strict=True)
        results = [operator.default(*piece, 0.0, self._spans.is_causal, scale=self._scale) for piece in pieces]
        return [torch.cat([*map(_unbatched, parts)]) for parts in zip(*results, strict=True)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = self._spans.queries, self._spans.keys
        output, log_sums = self._each(_cpu_forward, [(q, queries), (k, keys), (v, keys)])
        return output, log_sums.T

    def backward(self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logs: Tensor) -> list[Tensor]:
        queries, keys = self._spans.queries, self._spans.keys
        tensors = [(upstream, queries), (q, queries), (k, keys), (v, keys), (output, queries), (logs.T, queries)]
        return self._each(_cpu_backward, tensors)


class _CpuTiles:
    """The same for a window, which the CPU's kernel lacks: a tile at a time. A tile's keys include its prefix's."""

    def __init__(self, tiles: list[Tile], scale: float) -> None:
        self._tiles, self._scale = tiles, scale

    def _call(self, operator: Any, tile: Tile, *tensors: Tensor) -> list[Tensor]:
        results = operator.default(
            *map(_batched, tensors), 0.0, tile.mask is None, attn_mask=tile.mask, scale=self._scale
        )
        return [*map(_unbatched, results)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, logs = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)
        for tile in self._tiles:
            own = tile.queries
            output[own], logs[own] = self._call(_cpu_forward, tile, q[own], _keys(k, tile), _keys(v, tile))
        return output, logs.T

    def backward(self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logs: Tensor) -> list[Tensor]:
        of_q, sums = torch.empty_like(q), [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (k, v)]
        for tile in self._tiles:
            own, sizes = tile.queries, [part.stop - part.start for part in tile.keys]
            tensors = upstream[own], q[own], _keys(k, tile), _keys(v, tile), output[own], logs.T[own]
            of_q[own], *found = self._call(_cpu_backward, tile, *tensors)
            for total, gradient in zip(sums, found, strict=True):
                for part, addition in zip(tile.keys, gradient.split(sizes), strict=True):
                    total[part] += addition
        return [of_q, *(total.to(k.dtype) for total in sums)]


def _batched(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _unbatched(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _keys(tensor: Tensor, tile: Tile) -> Tensor:
    return torch.cat([tensor[part] for part in tile.keys]) if tile.keys[1:] else tensor[tile.keys[0]]


def can_flash(like: Tensor, layout: RowLayout, window: Window | None, head_size: int) -> bool:
    if like.device.type == "cuda":
        has_the_window = not (window and (window.is_chunked or layout.bundles))
        return like.dtype != torch.float32 and head_size <= _LARGEST_CUDA_HEAD and has_the_window
    return like.device.type == "cpu"


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: RowLayout,
        window: Window | None,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Any:
        kind, spans, ctx.across = _Cuda if q.is_cuda else _Cpu, layout.to_prefixes, None
        q, k, v = (tensor.contiguous() for tensor in (q, k, v))
        if window and not q.is_cuda:
            ctx.within, spans = _CpuTiles(layout.kept(window_tiles, window, _CPU_BLOCK, q.dtype), scale), None
        else:
            ctx.within = kind(layout.within, window.size if window else None, scale)
        output, log_sums = ctx.within.forward(q, k, v)
        if spans:
            ctx.across = kind(spans, None, scale)
            rest, prefixes = ctx.slices = slice(len(q) - sum(spans.queries), None), slice(sum(spans.keys))
            of_prefixes, their_sums = ctx.across.forward(q[rest], k[prefixes], v[prefixes])
            share = torch.sigmoid(their_sums - log_sums[:, rest]).T[..., None]
            output[rest] = torch.lerp(output[rest].float(), of_prefixes.float(), share)
            log_sums[:, rest] = torch.logaddexp(log_sums[:, rest], their_sums)
        if sinks is not None:
            ctx.sink_dtype, sinks = sinks.dtype, sinks.to(torch.float32, copy=True)[:, None]  # ZeRO-3 releases its own
            output.mul_(torch.sigmoid(log_sums - sinks).T[..., None])
            log_sums.copy_(torch.logaddexp(log_sums, sinks))
        ctx.save_for_backward(q, k, v, output, log_sums, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums, sinks = ctx.saved_tensors
        gradients = ctx.within.backward(upstream, q, k, v, output, log_sums)
        if ctx.across:
            rest, prefixes = ctx.slices
            more = ctx.across.backward(
                upstream[rest], q[rest], k[prefixes], v[prefixes], output[rest], log_sums[:, rest]
            )
            for gradient, part, addition in zip(gradients, (rest, prefixes, prefixes), more, strict=True):
                gradient[part].add_(addition)
        of_sinks = None
        if any(ctx.needs_input_grad[6:]):
            along = (upstream * output).sum(2, dtype=torch.float32).T
            of_sinks = -((sinks - log_sums).exp() * along).sum(1).to(ctx.sink_dtype)
        return *gradients, None, None, None, of_sinks
