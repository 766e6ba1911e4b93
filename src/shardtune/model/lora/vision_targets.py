"""The adapter's targets in a vision tower or a projector that is not frozen."""

import re
from collections.abc import Mapping

from torch import nn

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.lora.expert_targets import is_named
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import SideModule, is_inside
from shardtune.model.vision import Parts, modules_of
from shardtune.options.model import ALL_LINEAR, TOWER


def _linear_targets(modules: Mapping[str, nn.Module], targets: str | tuple[str, ...]) -> list[str]:
    """Gemma 4 keeps the linear layer of `q_proj` in `q_proj.linear`."""

    def is_meant(name: str) -> bool:
        if isinstance(targets, tuple):
            return any(is_named(name, target) for target in targets)
        return targets == ALL_LINEAR or bool(re.fullmatch(targets, name))

    linear = (name for name, module in modules.items() if isinstance(module, nn.Linear))
    return [name for name in linear if is_meant(name) or is_meant(name.removesuffix(".linear"))]


def _wrappable(part: SideModule) -> list[str]:
    """PEFT cannot train a list of modules whole, such as Qwen3-VL's further mergers, but each of its members."""
    is_list = isinstance(part.module, nn.ModuleList)
    return [f"{part.path}.{name}" for name, _ in part.module.named_children()] if is_list else [part.path]


def vision_targets(unfrozen: Parts, options: ModelSpec) -> tuple[list[str], list[str]]:
    """The whole names of the layers to adapt, and of the modules to train whole because none of theirs is a target."""
    layers, whole = list[str](), list[str]()
    for name, parts in unfrozen.items():
        modules = modules_of(parts)
        saved = [path for path in modules if any(is_named(path, given) for given in options.modules_to_save)]
        found = _linear_targets(modules, options.target_modules)
        layers += [layer for layer in found if not any(is_inside(f"{layer}.", path) for path in saved)]
        if name == TOWER and not (found or saved):
            leaves = dict.fromkeys(
                own.removesuffix(".linear").rpartition(".")[2] for own in _linear_targets(modules, ALL_LINEAR)
            )
            raise UserError(
                f"freeze_vision_tower is false, and target_modules names none of its layers: {some_of(leaves)}."
            )
        if name != TOWER and not found and all(any(part.path == path for part in parts) for path in saved):
            say("target_modules names no layer of the projector, so that is trained whole.")
            whole += [path for part in parts for path in _wrappable(part) if path not in saved]
    return layers, whole
