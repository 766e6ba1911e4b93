"""Attention over packed rows through torch's FlashAttention kernels, with no mask and no copy of a prefix.

A row that shares prefixes attends in parts: causally to its own tokens, and in full to the earlier ones. The results
are weighted by their softmax denominators. Given the joint output and denominator, each part's backward pass is exact.
A sink is one more term of the denominator. The public functions hide the denominator, so this calls the operators;
`attention.py` checks them before use.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtune.model.dtypes import cast
from shardtune.model.fast.row_layout import RowLayout, Spans, calls_across
from shardtune.model.fast.tiles import Tile, Window, mask_of, tiles

_aten = torch.ops.aten
_cpu_forward = _aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_CPU_BLOCK = 192  # queries in one masked call. Each also computes up to as many scores that the mask drops.
_CPU_LONG_ROW = 1024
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


class _CpuCall(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool
    mask: tuple[slice, slice] | None = None  # a part of `_causal_mask`


@cache
def _causal_mask(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([_CPU_LONG_ROW] * 2, -torch.inf, dtype=dtype, device="cpu").triu_(1)


def _cpu_calls(queries: slice, keys: slice, is_causal: bool) -> Iterator[_CpuCall]:
    """The kernel skips masked keys only in whole blocks of 512, so a shorter causal span is faster in parts."""
    length = queries.stop - queries.start
    count = max(1, round(length / _CPU_BLOCK)) if is_causal and length < _CPU_LONG_ROW else 1
    first = slice(queries.start, queries.start + length // count)
    yield _CpuCall(first, first if is_causal else keys, is_causal)
    for start, end in pairwise(length * part // count for part in range(1, count + 1)):
        own = slice(queries.start + start, queries.start + end)
        yield _CpuCall(own, slice(keys.start, own.stop), False, (slice(start, end), slice(end)))


class _Cpu:
    """The same, a span at a time and with no window."""

    def __init__(self, spans: Spans, window: int | None, scale: float) -> None:
        assert not window
        self._calls = [call for own, keys in spans.slices for call in _cpu_calls(own, keys, spans.is_causal)]
        self._scale = scale

    def _run(self, operator: Any, call: _CpuCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        mask = _causal_mask(tensors[0].dtype)[call.mask] if call.mask else None
        found: tuple[Tensor, ...] = operator(*tensors, 0.0, call.is_causal, attn_mask=mask, scale=self._scale)
        return found

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        results = [
            self._run(_cpu_forward, call, _batched(q, call.queries), _batched(k, call.keys), _batched(v, call.keys))
            for call in self._calls
        ]
        output, log_sums = map(_joined, zip(*results, strict=True))
        return output, log_sums.t()

    def backward(self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logs: Tensor) -> list[Tensor]:
        tensors = upstream, q, k, v, output, logs.t()
        if not self._calls[1:]:
            return [*map(_unbatched, self._run(_cpu_backward, self._calls[0], *map(_batched, tensors)))]
        # The kernel gives each thread a key head. With a copy of it for each query head, more threads have work.
        shape = k.shape[1], q.shape[1] // k.shape[1]
        of_q, sums = q.new_empty(q.shape), [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v)]
        *grouped, of_queries = (
            tensor.unflatten(1, (shape[0], -1)).movedim(0, 2).expand(*shape, *[-1] * (tensor.ndim - 1))
            for tensor in (*tensors, of_q)
        )
        for call in self._calls:
            own, keys = call.queries, call.keys
            parts = (tensor[:, :, part] for tensor, part in zip(grouped, (own, own, keys, keys, own, own), strict=True))
            of_queries[:, :, own], *found = self._run(_cpu_backward, call, *parts)
            for total, gradient in zip(sums, found, strict=True):
                total[keys].add_(gradient.sum(1, dtype=torch.float32).transpose(0, 1))
        return [of_q, *(cast(total, k.dtype) for total in sums)]


class _CpuTiles:
    """The same for a window, which the CPU's kernel lacks: a tile at a time. A tile's keys include its prefix's."""

    def __init__(self, layout: RowLayout, window: Window, scale: float) -> None:
        self._layout, self._window, self._scale = layout, window, scale
        self._tiles = layout.kept(tiles, window, _CPU_BLOCK)

    def _call(self, operator: Any, tile: Tile, *tensors: Tensor) -> list[Tensor]:
        mask = mask_of(tile, self._layout, self._window, tensors[0].dtype)
        results = operator(*map(_batched, tensors), 0.0, mask is None, attn_mask=mask, scale=self._scale)
        return [*map(_unbatched, results)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, logs = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
        for tile in self._tiles:
            own = tile.queries
            output[own], logs[own] = self._call(_cpu_forward, tile, q[own], tile.keys_of(k), tile.keys_of(v))
        return output, logs.T

    def backward(self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logs: Tensor) -> list[Tensor]:
        of_q, sums = q.new_empty(q.shape), [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (k, v)]
        for tile in self._tiles:
            own = tile.queries
            tensors = upstream[own], q[own], tile.keys_of(k), tile.keys_of(v), output[own], logs.T[own]
            of_q[own], *found = self._call(_cpu_backward, tile, *tensors)
            for total, gradient in zip(sums, found, strict=True):
                _add_at(total, own if tile.keys is None else tile.keys, gradient)
        return [of_q, *(total.to(k.dtype) for total in sums)]


def _batched(tensor: Tensor, tokens: slice | None = None) -> Tensor:
    """From [tokens, heads, ...] to [1, heads, tokens, ...], in one operation."""
    (count, heads, *size), (step, *others) = tensor.shape, tensor.stride()
    start, stop = (tokens.start, tokens.stop) if tokens else (0, count)
    shape, strides = (1, heads, stop - start, *size), (0, others[0], step, *others[1:])
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start * step)


def _unbatched(tensor: Tensor) -> Tensor:
    (_, heads, tokens, *size), (_, across, step, *others) = tensor.shape, tensor.stride()
    return tensor.as_strided((tokens, heads, *size), (step, across, *others))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*map(_unbatched, parts)]) if parts[1:] else _unbatched(parts[0])


def _add_at(total: Tensor, places: slice | Tensor, addition: Tensor) -> None:
    if isinstance(places, slice):
        total[places].add_(addition)
    else:
        total.index_add_(0, places, addition.to(total.dtype))


def can_flash(like: Tensor, layout: RowLayout, window: Window | None, head_size: int) -> bool:
    if like.device.type == "cuda":
        has_the_window = not (window and (window.is_chunked or layout.has_branches))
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
        kind = _Cuda if q.is_cuda else _Cpu
        q, k, v = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (q, k, v))
        if window and not q.is_cuda:
            ctx.within, ctx.across = _CpuTiles(layout, window, scale), []
        else:
            ctx.within = kind(layout.within, window.size if window else None, scale)
            ctx.across = [(kind(spans, None, scale), own, keys) for own, keys, spans in layout.kept(calls_across)]
        output, log_sums = ctx.within.forward(q, k, v)
        output = output.float() if ctx.across else output  # so that it is rounded once, however deep the tree
        for call, own, keys in ctx.across:
            theirs, their_sums = call.forward(q[own], k[keys], v[keys])
            so_far = log_sums[:, own]
            output[own] = output[own].lerp_(theirs.float(), torch.sigmoid(their_sums - so_far).T[..., None])
            log_sums[:, own] = torch.logaddexp(so_far, their_sums)
        output = cast(output, q.dtype)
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
        gradients = [gradient.float() for gradient in gradients] if ctx.across[1:] else gradients
        for call, own, keys in ctx.across:
            more = call.backward(upstream[own], q[own], k[keys], v[keys], output[own], log_sums[:, own])
            for gradient, places, addition in zip(gradients, (own, keys, keys), more, strict=True):
                _add_at(gradient, places, addition)
        of_sinks = None
        if any(ctx.needs_input_grad[6:]):
            along = (upstream * output).sum(2, dtype=torch.float32).T
            of_sinks = -((sinks - log_sums).exp() * along).sum(1).to(ctx.sink_dtype)
        return *(cast(gradient, q.dtype) for gradient in gradients), None, None, None, of_sinks
