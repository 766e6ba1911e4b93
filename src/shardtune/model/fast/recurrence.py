"""Packed rows through the layers of hybrid models: short convolutions, the gated delta rule and Mamba-2's scan.

These carry state from token to token, so a row must start from none, or from that at the end of its shared prefix. A
layer keeps its own forward pass, in which the calls of those three operations are bound to the functions here.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from shardtune.model.capabilities import add_capability
from shardtune.model.fast.kernels import proved_kernel
from shardtune.model.fast.row_layout import CurrentRows, Piece, RowLayout
from shardtune.model.fast.scan import CHUNK, scan
from shardtune.model.hf_compat import Override, globals_used, with_globals
from shardtune.model.transfers import to_device

_LEAST_FILLED = 0.75  # of its batch's longest row, for a row that is padded to it


def packed_recurrence(model: Any, current: CurrentRows) -> list[Override]:
    overrides: list[Override] = []
    for module in model.modules():
        if forward := _bound(type(module).forward, current):
            overrides.append((module, "forward", partial(forward, module)))
            # The convolution is never called, so ZeRO-3 must gather its weights with the layer's.
            kernels = [p for child in module.children() if isinstance(child, nn.Conv1d) for p in child.parameters()]
            add_capability(module, "packed_recurrence", [(module, "borrowed_parameters", kernels)])
    return overrides


def recurrent_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if _bound(type(module).forward, CurrentRows())]


def _bound(function: Callable[..., Any], current: CurrentRows) -> Callable[..., Any] | None:
    """None if it calls none of the operations."""
    ours: dict[str, Any] = {}
    for name, stock in globals_used(function).items():
        if name in _PACKED:
            ours[name] = partial(_PACKED[name], current, stock)
        elif name in _CALL_THEM:
            ours[name] = _bound(stock, current) or stock
    return with_globals(function, ours) if ours else None


def _with_history(layout: RowLayout, reach: int) -> tuple[Tensor, Tensor]:
    """Each piece after the `reach` tokens before it, of which a missing one is the index past the last token.

    Returns those tokens' places, and where among them each piece's own are.
    """
    sources, own, at, end = [], [], 0, layout.pieces[-1].end
    for piece in layout.pieces:
        sources += [range(end, end + 1)] * (reach - piece.position)
        sources += piece.places(max(piece.position - reach, 0), piece.position + piece.length)
        own.append(range(at + reach, at := at + reach + piece.length))
    return layout.index(sources), layout.index(own)


def _convolution(
    current: CurrentRows,
    stock: Any,
    conv1d: Any,
    hidden_states: Tensor,  # [1, channels, tokens]
    *_: Any,
    activation: str | None = None,
    dilation: int = 1,
    **__: Any,
) -> Tensor:
    weight, x = conv1d.weight.squeeze(1), hidden_states.squeeze(0).T
    sources, own = current.layout.kept(_with_history, (weight.shape[1] - 1) * dilation)
    inputs = functional.pad(x, (0, 0, 0, 1)).index_select(0, sources)
    function = globals_used(stock)["causal_conv1d_fn"]
    settings = {"activation": activation, **({"dilation": dilation} if dilation > 1 else {})}
    samples = partial(_convolution_samples, weight.shape[1], conv1d.bias is not None)
    if proved_kernel(function, "causal_conv1d", samples, x, settings):
        bias = None if conv1d.bias is None else conv1d.bias.to(x.dtype)
        output: Tensor = (
            function(inputs.T[None], weight.to(x.dtype), bias, **settings).squeeze(0).T.index_select(0, own)
        )
        return output.T[None]
    # A sum of shifted copies keeps the tokens' own memory layout, and on a CPU is faster than `conv1d`.
    output = _Shifts.apply(inputs, weight.T.to(x.dtype).contiguous(), dilation).index_select(0, own)
    output = output if conv1d.bias is None else output + conv1d.bias.to(x.dtype)
    return (ACT2FN[activation](output) if activation else output).T[None]


class _Shifts(torch.autograd.Function):
    """A causal convolution of x [tokens, channels] with weights [taps, channels], summed in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, dilation: int) -> Tensor:
        ctx.shifts = [*enumerate(range((len(weights) - 1) * dilation, -1, -dilation))]
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        output = torch.zeros_like(x, dtype=torch.float32)
        for tap, shift in ctx.shifts:
            output[shift:].addcmul_(x[: len(x) - shift], weights[tap])
        return output.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weights = ctx.saved_tensors
        of_x, of_weights = torch.zeros_like(upstream, dtype=torch.float32), []
        for tap, shift in ctx.shifts:
            of_x[: len(of_x) - shift].addcmul_(upstream[shift:], weights[tap])
            if x is not None:
                of_weights.append((upstream[shift:] * x[: len(x) - shift]).sum(0, dtype=torch.float32))
        return of_x.to(upstream.dtype), torch.stack(of_weights).to(weights.dtype) if of_weights else None, None


def _convolution_samples(taps: int, has_bias: bool, draw: Callable[..., Tensor]) -> dict[str, Any]:
    return {"x": draw(1, 100, 64).transpose(1, 2), "weight": draw(64, taps), **({"bias": draw(64)} if has_bias else {})}


class _Batch(NamedTuple):
    pieces: list[Piece]
    length: int
    are_prefixes: bool


def _cut_at_branches(layout: RowLayout) -> list[Piece]:
    """Pieces that each continue the last token of their parent, since only there does a scan give its state."""
    ending_at: dict[int, Piece] = {}
    for piece in layout.pieces:
        before = ending_at[piece.parent.place(piece.position)] if piece.parent else None
        edges = {piece.position, piece.position + piece.length, *(child.position for child in piece.children)}
        for first, last in pairwise(sorted(edges)):
            before = ending_at[piece.place(last)] = Piece(piece.place(first), last - first, first, before)
    return [*ending_at.values()]


def _batches(layout: RowLayout) -> tuple[list[_Batch], Tensor, Tensor]:
    """Pieces of about one length, each prefix before its rows. Also the places of their tokens, and the way back.

    A row is padded with its last token, which changes none of its outputs. A prefix is not: its last state counts.
    """
    cut = _cut_at_branches(layout)
    prefixes = {piece.parent for piece in cut}
    batches: list[_Batch] = []

    def kind(piece: Piece) -> tuple[bool, int]:
        return piece not in prefixes, piece.position if piece in prefixes else bool(piece.parent)

    for (are_rows, _), pieces in groupby(sorted(cut, key=lambda p: (kind(p), -p.length)), kind):
        length = 0
        for piece in pieces:
            is_near = length and are_rows and -(-piece.length // CHUNK) >= _LEAST_FILLED * -(-length // CHUNK)
            if not (is_near or piece.length == length):
                batches.append(_Batch([], length := piece.length, not are_rows))
            batches[-1].pieces.append(piece)
    places, back, at = [], np.empty(layout.pieces[-1].end, np.int64), 0
    for batch in batches:
        for piece in batch.pieces:
            places.append(np.arange(piece.start, piece.start + batch.length).clip(max=piece.end - 1))
            back[piece.start : piece.end], at = np.arange(at, at + piece.length), at + batch.length
    return batches, to_device(np.concatenate(places), layout.device), to_device(back, layout.device)


def _by_batch(layout: RowLayout, step: Callable[..., tuple[Tensor, Any]], *inputs: Tensor) -> Tensor:
    """`step(*inputs, states, keeps_states)` gives a batch's outputs and last states. Inputs are [1, tokens, ...]."""
    batches, places, back = layout.kept(_batches)
    sizes = [len(batch.pieces) * batch.length for batch in batches]
    parts = [tensor.squeeze(0).index_select(0, places).split(sizes) for tensor in inputs]
    states, outputs = dict[Piece | None, Tensor](), []
    for batch, *own in zip(batches, *parts, strict=True):
        initial = torch.stack([states[piece.parent] for piece in batch.pieces]) if batch.pieces[0].parent else None
        output, final = step(*(part.unflatten(0, (-1, batch.length)) for part in own), initial, batch.are_prefixes)
        outputs.append(output.flatten(0, 1))
        states.update(zip(batch.pieces, final, strict=True) if batch.are_prefixes else ())
    return torch.cat(outputs).index_select(0, back)[None]


def _delta_rule(
    current: CurrentRows,
    stock: Any,
    query: Tensor,  # [1, tokens, key heads, size]
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    settings = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    samples = partial(_delta_rule_samples, key.shape[2:], value.shape[2:], g.shape[2:])
    has_kernel = proved_kernel(stock, "fla", samples, value, settings | {"output_final_state": True})

    def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Any, keeps_states: bool) -> Any:
        if has_kernel:
            return stock(q, k, v, g=g, beta=beta, initial_state=states, output_final_state=keeps_states, **settings)
        return scan(q, k, v, g, beta, states, q.shape[-1] ** -0.5, use_qk_l2norm_in_kernel)

    return _by_batch(current.layout, step, query, key, value, g, beta), None


def _delta_rule_samples(keys: Any, values: Any, decays: Any, draw: Callable[..., Tensor]) -> dict[str, Any]:
    q, k = (functional.normalize(draw(2, 100, *keys), dim=-1) for _ in range(2))
    gates = {"g": -draw(2, 100, *decays).float().abs() / 10, "beta": draw(2, 100, values[0]).sigmoid()}
    states = draw(2, values[0], keys[1], values[1]).float()
    return {"q": q, "k": k, "v": draw(2, 100, *values), **gates, "initial_state": states}


def _mamba2(
    current: CurrentRows,
    stock: Any,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    chunk_size: int,
    **given: Any,
) -> Tensor:
    settings: dict[str, Any] = {name: given[name] for name in ("dt_softplus", "dt_limit") if name in given}
    samples = partial(_mamba2_samples, x.shape[2:], b.shape[2:])
    trial = settings | {"chunk_size": chunk_size, "return_final_states": True}
    has_kernel = proved_kernel(stock, "mamba_ssm", samples, x, trial)
    settings |= {name: given.get(name) for name in ("D", "dt_bias", "z")}

    def step(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, states: Any, keeps_states: bool) -> Any:
        if not has_kernel:
            return _plain_mamba2(x, dt, a, b, c, states, **settings)
        found = stock(x, dt, a, b, c, chunk_size, initial_states=states, return_final_states=keeps_states, **settings)
        return found if keeps_states else (found, None)

    return _by_batch(current.layout, step, x, dt, b, c)


def _plain_mamba2(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, states: Tensor | None, **settings: Any
) -> tuple[Tensor, Tensor]:
    if settings["z"] is not None:
        raise NotImplementedError("its scan takes a gate")
    dt = dt if settings["dt_bias"] is None else dt + settings["dt_bias"].to(dt.dtype)
    dt = (functional.softplus(dt) if settings.get("dt_softplus") else dt).clamp(*settings.get("dt_limit", (0.0,)))
    output, last = scan(c, b, x * dt[..., None].float(), a.float() * dt.float(), None, states)
    return output if settings["D"] is None else output.addcmul(x, settings["D"][:, None]), last


def _mamba2_samples(heads: Any, groups: Any, draw: Callable[..., Tensor]) -> dict[str, Any]:
    inputs = {"x": draw(2, 100, *heads), "dt": draw(2, 100, heads[0]).abs(), "A": -draw(heads[0]).float().abs() / 10}
    return inputs | {
        "B": draw(2, 100, *groups),
        "C": draw(2, 100, *groups),
        "initial_states": draw(2, *heads, groups[1]),
    }


def _declined(*_: Any, **__: Any) -> None:
    """Mamba-2's all-in-one kernel takes no shared prefix and skips the adapters. Its caller then does the steps."""


# By the names that Transformers gives them in each model's file.
_PACKED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _declined,
}
_CALL_THEM = ("mamba2_scan_forward",)
