"""Checking an optional package's kernel, on this device, against Transformers' PyTorch version of it."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from shardtune.console import say
from shardtune.errors import first_line
from shardtune.model.hf_compat import plain_version

_TOLERANCE = 0.03  # of each result's norm. The kernels multiply in half precision or TF32 whatever their inputs are.


def proved_kernel(
    function: Any, package: str, samples: "partial[dict[str, Any]]", like: Tensor, settings: Mapping[str, Any]
) -> bool:
    """Whether `function`, which runs the package's kernel where it can, has one that agrees on random `samples`."""
    hashable = tuple((name, tuple(one) if isinstance(one, list) else one) for name, one in settings.items())
    return _agrees(function, package, samples.func, samples.args, like.device, like.dtype, hashable)


@cache
def _agrees(
    function: Any,
    package: str,
    samples: Callable[..., dict[str, Any]],
    shapes: tuple[Any, ...],
    device: torch.device,
    dtype: torch.dtype,
    settings: tuple[tuple[str, Any], ...],
) -> bool:
    if not has_kernels(package, device):
        return False
    try:
        # Gradient checkpointing may be recording, and must not see this trial's tensors.
        with (
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            found, expected = (
                _results(partial(one, **dict(settings)), partial(samples, *shapes), device, dtype)
                for one in (function, plain_version(function))
            )
        pairs = zip(found, expected, strict=True)
        if all((ours - theirs).norm() <= _TOLERANCE * theirs.norm() for ours, theirs in pairs):
            return True
        reason = "its results differ from PyTorch's"
    except Exception as error:  # Triton has errors of its own
        reason = first_line(error)
    say(f"{package} is installed, but is not used for {plain_version(function).__name__}: {reason}.")
    return False


def has_kernels(package: str, device: torch.device) -> bool:
    return device.type != "cpu" and find_spec(package) is not None


def _results(function: Any, samples: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The outputs, and the gradient of each input."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    inputs = {name: tensor.detach().requires_grad_() for name, tensor in samples(draw).items()}
    # The two name their first arguments differently.
    named = {name: tensor for name, tensor in inputs.items() if name in inspect.signature(function).parameters}
    outputs = function(*(tensor for name, tensor in inputs.items() if name not in named), **named)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    gradients = torch.autograd.grad(outputs, [*inputs.values()], [draw(*one.shape).to(one) for one in outputs])
    return [tensor.detach().float() for tensor in (*outputs, *gradients)]
