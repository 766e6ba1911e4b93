"""Attention over packed rows through torch's FlashAttention kernels, with no mask and no copy of a prefix.

A row that shares a prefix attends twice: causally to its own tokens, and in full to the prefix. The two results are
weighted by their softmax denominators. Given the joint output and denominator, each kernel's backward pass is exact.
The public functions hide the denominator, so this calls the operators; `attention.py` checks them before use.
"""

from typing import Any

import torch
from torch import Tensor

from shardtune.model.fast.row_layout import RowLayout, Spans

_aten = torch.ops.aten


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
        pieces = zip(*(tensor.transpose(0, 1)[None].split(lengths, dim=2) for tensor, lengths in tensors), strict=True)
        results = [operator.default(*piece, 0.0, self._spans.is_causal, scale=self._scale) for piece in pieces]
        return [torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True)]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = self._spans.queries, self._spans.keys
        operator = _aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sums = self._each(operator, [(q, queries), (k, keys), (v, keys)])
        return output, log_sums.T

    def backward(self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, logs: Tensor) -> list[Tensor]:
        queries, keys = self._spans.queries, self._spans.keys
        tensors = [(upstream, queries), (q, queries), (k, keys), (v, keys), (output, queries), (logs.T, queries)]
        return self._each(_aten._scaled_dot_product_flash_attention_for_cpu_backward, tensors)


def can_flash(like: Tensor, layout: RowLayout, window: int | None) -> bool:
    if like.device.type == "cuda":
        return like.dtype != torch.float32 and not (window and layout.bundles)
    return like.device.type == "cpu" and not window


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: RowLayout, window: int | None, scale: float) -> Any:
        kind = _Cuda if q.is_cuda else _Cpu
        q, k, v = (tensor.contiguous() for tensor in (q, k, v))
        ctx.within, ctx.across = kind(layout.within, window, scale), None
        output, log_sums = ctx.within.forward(q, k, v)
        if spans := layout.to_prefixes:
            ctx.across = kind(spans, None, scale)
            rest, prefixes = ctx.slices = slice(len(q) - sum(spans.queries), None), slice(sum(spans.keys))
            of_prefixes, their_sums = ctx.across.forward(q[rest], k[prefixes], v[prefixes])
            share = torch.sigmoid(their_sums - log_sums[:, rest]).T[..., None]
            output[rest] = torch.lerp(output[rest].float(), of_prefixes.float(), share)
            log_sums[:, rest] = torch.logaddexp(log_sums[:, rest], their_sums)
        ctx.save_for_backward(q, k, v, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, output, log_sums = ctx.saved_tensors
        gradients = ctx.within.backward(upstream, q, k, v, output, log_sums)
        if ctx.across:
            rest, prefixes = ctx.slices
            more = ctx.across.backward(
                upstream[rest], q[rest], k[prefixes], v[prefixes], output[rest], log_sums[:, rest]
            )
            for gradient, part, addition in zip(gradients, (rest, prefixes, prefixes), more, strict=True):
                gradient[part].add_(addition)
        return *gradients, None, None, None
