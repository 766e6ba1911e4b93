"""Stacked experts, whose weights a forward pass must not keep.

Autograd would save each layer's stack for the backward pass. With an adapter that is the sum W + BA, a second copy of
most of the model. Under ZeRO-3 it is the gathered stack, which could then never be released.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardtune.model.capabilities import add_capability
from shardtune.shapes import whole_shape


def _stacks(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each module of experts, with the names of its weights that are [experts, rows, columns]."""
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False) if "experts" in path.split(".") else ()
        if names := [name for name, weight in own if len(whole_shape(weight)) == 3]:
            yield module, names


def has_stacked_experts(model: nn.Module) -> bool:
    return any(_stacks(model))


def remake_expert_weights(model: nn.Module) -> None:
    """Have the backward pass recompute each stack. Not with gradient checkpointing, whose hooks these would hide."""
    for experts, names in _stacks(model):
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
