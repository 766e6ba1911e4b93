"""Stacked experts, whose weights a forward pass must not keep.

Autograd would save each layer's stack for the backward pass. With an adapter that is the sum W + BA, a second copy of
most of the model. Under ZeRO-3 it is the gathered stack, which could then never be released.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardtune.model.capabilities import add_capability
from shardtune.shapes import whole_shape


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
        add_capability(experts, "remade_expert_weights", [(experts, "forward", partial(_forward, experts, names))])


def _forward(experts: nn.Module, names: list[str], *arguments: Any, **keywords: Any) -> Any:
    # Read here, and not in `pack`, which runs without gradients: PEFT caches W + BA when it is first read.
    weights = {name: getattr(experts, name) for name in names}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for name, weight in weights.items():
            # A loop over the experts saves each one's slice, and would recompute the whole stack for every one.
            if tensor.numel() == weight.numel() and (tensor is weight or tensor._base is weight):
                return _remaker(experts, name, tensor.shape, tensor.stride())
        return tensor.detach().detach

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
            return type(experts).forward(experts, *arguments, **keywords)
    finally:
        weights.clear()  # the graph keeps `pack`, and would keep these with it


def _remaker(experts: Any, name: str, shape: torch.Size, strides: tuple[int, ...]) -> Callable[[], Tensor]:
    """PEFT adds its factors through a parametrisation, which still works once it has been taken off the module."""
    is_adapted = parametrize.is_parametrized(experts, name)
    source = experts.parametrizations[name] if is_adapted else getattr(experts, name).detach

    @torch.no_grad()
    def make() -> Tensor:
        weight: Tensor = source()
        return weight.as_strided(shape, strides)

    return make
