"""Stacked experts, whose weights a forward pass must not keep.

Autograd would save each layer's stack for the backward pass. With an adapter that is the sum W + BA, a second copy of
most of the model. Under ZeRO-3 it is the gathered stack, which could then never be released.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardtune.model.capabilities import add_capability
from shardtune.model.quantization import is_quantised
from shardtune.shapes import whole_shape

REMAKES = "shardtune_remakes"  # on quantised experts, which have a forward pass of their own


def stacks(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[str]]]:
    """Each module of experts, with its path and the names of its weights that are [experts, rows, columns]."""
    for path, module in model.named_modules():
        is_of_experts = "experts" in path.split(".") or "Experts" in type(module).__name__
        own = module.named_parameters(recurse=False) if is_of_experts else ()
        if names := [name for name, weight in own if len(whole_shape(weight)) == 3]:
            yield path, module, names


def has_stacked_experts(model: nn.Module) -> bool:
    return any(stacks(model))


def describe_experts(model: nn.Module) -> str | None:
    """Whether a mixture's routed experts and routers are trained. Call it once the adapters are on."""
    paths = {path for path, _ in model.named_modules() if path.endswith(".experts")}
    paths |= {path.replace(".base_layer", "") for path, *_ in stacks(model) if "experts" not in path.split(".")}
    if not paths:
        return None
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    blocks = {path.rpartition(".")[0] for path in paths}

    def state(parts: Collection[str]) -> str:
        starts = tuple(f"{part}." for part in parts)
        inside = [name for name in trained if name.startswith(starts)]
        count = sum(any(name.startswith(f"{block}.") for name in inside) for block in blocks)
        return (
            "trained" if count == len(blocks) else f"trained in {count} of {len(blocks)} layers" if count else "frozen"
        )

    routers = [f"{block}.{name}" for block in blocks for name in ("gate", "router")]
    return (
        f"The routed experts are {state(paths)}, and their routers are {state(routers)}. The routers' auxiliary "
        "(load-balancing) loss is off, since it would depend on how rows are packed."
    )


def remake_expert_weights(model: nn.Module) -> None:
    """Have the backward pass recompute each stack. Not with gradient checkpointing, whose hooks these would hide."""
    for _, experts, names in stacks(model):
        name, value = (REMAKES, True) if is_quantised(experts) else ("forward", partial(_forward, experts, names))
        add_capability(experts, "remade_expert_weights", [(experts, name, value)])


def _forward(experts: nn.Module, names: list[str], *arguments: Any, **keywords: Any) -> Any:
    # Read here, and not in `pack`, which runs without gradients: PEFT caches W + BA when it is first read.
    with remaking({name: getattr(experts, name) for name in names}, partial(_source, experts)):
        return type(experts).forward(experts, *arguments, **keywords)


def _source(experts: Any, name: str) -> Any:
    """PEFT adds its factors through a parametrisation, which still works once it has been taken off the module."""
    is_adapted = parametrize.is_parametrized(experts, name)
    return experts.parametrizations[name] if is_adapted else getattr(experts, name).detach


@contextmanager
def remaking(weights: dict[str, Tensor], source: Callable[[str], Callable[[], Tensor]]) -> Iterator[None]:
    """Autograd saves none of these weights, but the function that `source` gives for its name."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for name, weight in weights.items():
            # A loop over the experts saves each one's slice, and would recompute the whole stack for every one.
            if tensor.numel() == weight.numel() and tensor.data_ptr() == weight.data_ptr():
                return partial(_remade, source(name), tensor.shape, tensor.stride())
        return tensor.detach().detach

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
            yield
    finally:
        weights.clear()  # the graph keeps `pack`, and would keep these with it


@torch.no_grad()
def _remade(make: Callable[[], Tensor], shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return make().as_strided(shape, strides)
