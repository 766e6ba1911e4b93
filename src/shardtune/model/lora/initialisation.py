"""The initialisations that start from the base weights: PiSSA, OLoRA and LoftQ. The ranks share their layers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from torch import Tensor

from shardtune.console import say
from shardtune.errors import UserError, counted
from shardtune.model.hf_compat import unpartitioned
from shardtune.model.lora import decompositions
from shardtune.model.lora.decompositions import Factors
from shardtune.model.lora.layer_progress import layer_progress
from shardtune.model.lora.layers import ADAPTER, factors, has_dora, row_norms
from shardtune.model.lora.ranks import Ranks
from shardtune.model.quantization import dense_weight

Layers = Mapping[str, Any]  # PEFT's, by name


def check_rank(name: str, layer: Any, method: str) -> None:
    most = min(layer.in_features, layer.out_features)
    if layer.r[ADAPTER] > most:
        raise UserError(f"init_weights {method} needs a lora_rank of at most {most}, the smaller side of {name}.")


def _shape(layer: Any) -> tuple[int, int]:
    return layer.out_features, layer.in_features


def _decompose_once(
    layers: Layers,
    method: str,
    ranks: Ranks,
    matrix: Callable[[str, bool], Tensor | None],
    decompose: Callable[[str, Tensor], Factors],
) -> dict[str, Factors]:
    """Every layer's factors, on the CPU. Every rank must call this.

    In each round, every rank takes one layer. All call `matrix(name, is_own)` for each layer of the round, since that
    may be collective, and it returns None unless the layer is the rank's own. Only then do they start to decompose.
    """
    busy = min(ranks.count, len(layers))
    say(f"Decomposing the weights for {method}, on {counted(busy, 'rank')} ({ranks.device.type}).")
    # By their cost, because a round lasts as long as its slowest layer.
    names = sorted(layers, key=lambda name: -(min(shape := _shape(layers[name])) ** 2) * max(shape))
    found = {}
    with layer_progress("Decomposing", len(names)) as advance:
        for start in range(0, len(names), ranks.count):
            owners = {name: owner for owner, name in enumerate(names[start : start + ranks.count])}
            matrices = {name: matrix(name, owner == ranks.rank) for name, owner in owners.items()}
            own = {
                name: decompose(name, weight)
                for name, weight in matrices.items()
                if weight is not None and weight.isfinite().all()
            }
            del matrices
            for name, owner in owners.items():
                found[name] = _shared(own.get(name), layers[name], owner, ranks)
                if not all(factor.isfinite().all() for factor in found[name]):
                    raise UserError(f"init_weights {method} cannot decompose {name}: its weight is not finite.")
                advance()
    return {name: found[name] for name in layers}


def _shared(own: Factors | None, layer: Any, owner: int, ranks: Ranks) -> Factors:
    """The owner's factors. If it has none they are NaN, so that all ranks learn of it and none is left waiting."""
    outputs, inputs = _shape(layer)
    shape, sent = (layer.r[ADAPTER], inputs + outputs), None
    if ranks.rank == owner:
        sent = torch.cat([own[0], own[1].T], dim=1) if own else torch.full(shape, torch.nan)
    both = ranks.broadcast(sent, shape, owner).cpu()
    return both[:, :inputs].contiguous(), both[:, inputs:].T.contiguous()


@torch.no_grad()
def base_factors(layers: Layers, method: str) -> dict[str, Factors]:
    """What PiSSA or OLoRA takes out of each base weight. Every rank must call this, with the same random state."""
    ranks, iterations = Ranks.current(), method.partition("_niter_")[2]
    # Every rank draws for every layer, in the model's order, so that a layer's draw does not depend on who takes it.
    sketches = {
        name: decompositions.draw_sketch(_shape(layer), layer.r[ADAPTER])
        for name, layer in layers.items()
        if iterations
    }

    def weight(name: str, is_own: bool) -> Tensor | None:
        base = layers[name].get_base_layer()
        with gather_params_ctx(base.weight, modifier_rank=None):
            # Always a copy: BLAS rounds by alignment, which a mapped file and a gathered shard do not share.
            return dense_weight(base).to(ranks.device, torch.float32, copy=True) if is_own else None

    def decompose(name: str, matrix: Tensor) -> Factors:
        rank, scaling = layers[name].r[ADAPTER], layers[name].scaling[ADAPTER]
        if method == "olora":
            return decompositions.orthonormal(matrix, rank)
        if iterations:
            return decompositions.sketched_principal(matrix, sketches[name], int(iterations), scaling)
        return decompositions.principal(matrix, rank, scaling)

    return _decompose_once(layers, method, ranks, weight, decompose)


def saved_factors(layers: Layers, read: Callable[[str], Tensor]) -> dict[str, Factors]:
    """Those that a run began with, from the adapter that it saved `on_untouched_base`. Every rank must call this."""
    found = {}
    for name, layer in layers.items():
        a, b, rank = read(f"{name}.lora_A.weight"), read(f"{name}.lora_B.weight"), layer.r[ADAPTER]
        found[name] = a[-rank:].cpu(), -b[:, -rank:].cpu()
    return found


@torch.no_grad()
def split_base(layers: Layers, parts: Mapping[str, Factors], dtype: torch.dtype) -> dict[str, Factors]:
    """Move these parts of the base weights into the adapter, and return them as stored. Every rank must call this."""
    device = Ranks.current().device
    with layer_progress("Splitting the base", len(layers)) as advance:
        for name, layer in layers.items():
            # What leaves the base must be exactly what the saved adapter takes out again: the factors as stored.
            a, b = (part.to(dtype).float().clone(memory_format=torch.contiguous_format) for part in parts[name])
            layer.moved_from_base = a, b
            _start_from(layer, (a, b))
            base = layer.get_base_layer()
            with gather_params_ctx(base.weight):
                weight = dense_weight(base)
                weight.copy_(weight.to(device).float() - layer.scaling[ADAPTER] * b.to(device) @ a.to(device))
            advance()
    return {name: layer.moved_from_base for name, layer in layers.items()}


@torch.no_grad()
def correct_quantisation(layers: Layers, load_unquantised: Callable[[], Any]) -> None:
    """LoftQ: make sBA the best approximation of what quantising took from each weight. Every rank must call this.

    One round of the method, because a second would quantise other weights than the untouched base's. Only the first
    rank loads the unquantised model: Transformers maps most weights from their files, but copies those it rearranges.
    """
    ranks = Ranks.current()
    with unpartitioned():
        original = load_unquantised() if ranks.rank == 0 else None

    def error(name: str, is_own: bool) -> Tensor | None:
        sent = (
            None if original is None else dense_weight(original.get_submodule(name.removeprefix("base_model.model.")))
        )
        unquantised = ranks.broadcast(sent, _shape(layers[name]), 0)
        with gather_params_ctx((base := layers[name].get_base_layer()).weight, modifier_rank=None):
            return unquantised - dense_weight(base).to(unquantised) if is_own else None

    def decompose(name: str, matrix: Tensor) -> Factors:
        return decompositions.principal(matrix, layers[name].r[ADAPTER], layers[name].scaling[ADAPTER])

    for name, start in _decompose_once(layers, "loftq", ranks, error, decompose).items():
        _start_from(layers[name], start)


def _start_from(layer: Any, start: Factors) -> None:
    for factor, value in zip(factors(layer), start, strict=True):
        factor.data = value.to(factor.device, copy=True)


@torch.no_grad()
def reset_magnitude(layer: Any) -> None:
    """Start DoRA at a scale of exactly 1. PEFT takes the norm in the base's precision. Every rank must call this."""
    if has_dora(layer):
        base = layer.get_base_layer()
        with gather_params_ctx(base.weight, modifier_rank=None):
            norms = row_norms(dense_weight(base), *factors(layer), layer.scaling[ADAPTER])
        layer.lora_magnitude_vector[ADAPTER].weight.data = norms


def on_untouched_base(trained: Factors, initial: Factors) -> Factors:
    """Factors of the two ranks together, whose product is BA - B0 A0: the change to the base before the split."""
    return torch.cat([trained[0], initial[0]]), torch.cat([trained[1], -initial[1]], dim=1)
