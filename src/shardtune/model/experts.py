"""Stacked experts, whose weights a forward pass must not keep.

Autograd would save each layer's stack for the backward pass. With an adapter that is the sum W + BA, a second copy of
most of the model. Under ZeRO-3 it is the gathered stack, which could then never be released.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


def _stacks(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    """Each module of experts, with the names of its weights that are [experts, rows, columns]."""
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False) if "experts" in path.split(".") else ()
        if names := [name for name, weight in own if len(getattr(weight, "ds_shape", weight.shape)) == 3]:
            yield module, names


def has_stacked_experts(model: nn.Module) -> bool:
    return any(_stacks(model))


def remake_expert_weights(model: nn.Module) -> None:
    """Have the backward pass read or add up each stack again. Not with checkpointing, whose hooks these would hide."""
    for experts, names in _stacks(model):
        _hook(experts, names)


def _hook(experts: nn.Module, names: list[str]) -> None:
    context, weights = ExitStack(), dict[str, Any]()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for name, weight in weights.items():
            # A loop over the experts saves each one's slice, and would add up the stack for every one.
            if tensor.numel() == weight.numel() and (tensor is weight or tensor._base is weight):
                return _remaker(experts, name, tensor.shape, tensor.stride())
        return tensor.detach().detach

    def enter(*_: Any) -> None:
        # Not in `pack`, which runs without gradients: PEFT caches a sum when it is first read.
        weights.update({name: getattr(experts, name) for name in names})
        context.callback(weights.clear)
        context.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()))

    experts.register_forward_pre_hook(enter)
    experts.register_forward_hook(lambda *_: context.close(), always_call=True)


def _remaker(experts: Any, name: str, shape: torch.Size, strides: tuple[int, ...]) -> Callable[[], Tensor]:
    """PEFT adds its factors through a parametrisation, which still works once it has been taken off the module."""
    is_adapted = parametrize.is_parametrized(experts, name)
    source = experts.parametrizations[name] if is_adapted else getattr(experts, name).detach

    @torch.no_grad()
    def make() -> Tensor:
        weight: Tensor = source()
        return weight.as_strided(shape, strides)

    return make
