"""A capability is a named shortcut, given as overrides: attributes to set on the model's modules or configs.

One that computes what the stock code does for any call is installed with `add_capability`. One that needs packed rows
is applied through `Overrides`, only during an objective's forward pass, so `generate` never sees it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

from torch import nn

from shardtune.model.hf_compat import CHECKPOINT_FUNCTION, Override, checkpointable_modules

_RECORD = "shardtune_capabilities"  # on a module: each capability's name, and the overrides that undo it


def _apply(overrides: Sequence[Override]) -> list[Override]:
    """Returns the overrides that undo these. The value `...` removes an attribute, which uncovers the class's."""
    undo = []
    for owner, name, value in overrides:
        undo.append((owner, name, owner.__dict__.pop(name, ...)))
        if value is not ...:
            owner.__dict__[name] = value
    return undo[::-1]


@contextmanager
def overridden(overrides: Sequence[Override]) -> Iterator[None]:
    undo = _apply(overrides)
    try:
        yield
    finally:
        _apply(undo)


def add_capability(module: nn.Module, name: str, overrides: Sequence[Override] = ()) -> None:
    """List the name as in use, and apply these overrides until `remove_capabilities`."""
    vars(module).setdefault(_RECORD, {}).setdefault(name, [])[:0] = _apply(overrides)


def capabilities_in_use(model: nn.Module) -> list[str]:
    """The names of the model's shortcuts, sorted. Call it after the objective was made, which adds most of them."""
    return sorted({name for module in model.modules() for name in vars(module).get(_RECORD, ())})


def remove_capabilities(model: nn.Module) -> None:
    """Leave only stock Transformers and PEFT. An objective that was made for this model can no longer be used."""
    for module in model.modules():
        for undo in reversed(vars(module).pop(_RECORD, {}).values()):
            _apply(undo)


class Overrides:
    """Overrides for a forward pass. They also hold while gradient checkpointing repeats a part of it."""

    def __init__(self, model: nn.Module, overrides: Sequence[Override]) -> None:
        self._model, self._overrides = model, overrides

    @cached_property
    def _by_layer(self) -> dict[nn.Module, list[Override]]:
        """What recomputing each layer needs: the overrides of its own modules, and those of the configs."""
        inside = {layer: set(layer.modules()) for layer in checkpointable_modules(self._model)}
        return {
            layer: [one for one in self._overrides if not isinstance(one[0], nn.Module) or one[0] in modules]
            for layer, modules in inside.items()
        }

    def applied(self, for_this_pass: Sequence[Override] = ()) -> AbstractContextManager[None]:
        checkpoints = [
            (
                layer,
                CHECKPOINT_FUNCTION,
                partial(_checkpoint, vars(layer)[CHECKPOINT_FUNCTION], [*overrides, *for_this_pass]),
            )
            for layer, overrides in self._by_layer.items()
            if CHECKPOINT_FUNCTION in vars(layer)
        ]
        return overridden([*self._overrides, *for_this_pass, *checkpoints])


def _checkpoint(stock: Any, overrides: list[Override], function: Any, *inputs: Any, **keywords: Any) -> Any:
    return stock(overridden(overrides)(function), *inputs, **keywords)
