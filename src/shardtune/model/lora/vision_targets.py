"""The adapter's targets in a run whose vision tower or projector is not frozen."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from torch import nn

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.lora.expert_targets import expert_layers, is_named
from shardtune.model.lora.targets import target_modules
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import SideModule, is_inside, text_modules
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


def _left_for_the_text(model: Any, options: ModelSpec, unfrozen: Parts, layers: list[str]) -> str | tuple[str, ...]:
    """`target_modules` without the names that only these `layers` have. An unknown name stays, to be refused."""
    given, text = options.target_modules, [*text_modules(model), *expert_layers(model)]
    if isinstance(given, str):
        return given if given == ALL_LINEAR or not layers or any(re.fullmatch(given, name) for name in text) else ()

    def names_one_of(target: str, names: Iterable[str]) -> bool:
        return any(is_named(name, target) for name in names)

    adapted = [*layers, *(layer.removesuffix(".linear") for layer in layers)]
    left = [target for target in given if names_one_of(target, text) or not names_one_of(target, adapted)]
    others = modules_of([part for own in unfrozen.values() for part in own])
    for target in left:
        if not names_one_of(target, text) and (options.freeze_language_model or names_one_of(target, others)):
            raise UserError(f"target_modules: {target!r} is no linear layer that this run can adapt. Leave it out.")
        if options.freeze_language_model and not names_one_of(target, adapted):
            raise UserError(f"target_modules: only the language model has {target!r}, and it is frozen. Leave it out.")
    return (*left,)


def text_targets(
    model: Any, options: ModelSpec, resumed: Mapping[str, Any] | None, unfrozen: Parts, layers: list[str]
) -> list[str]:
    """The language model's, by their whole names, since a short one could also be of the other parts' `layers`."""
    given, text = _left_for_the_text(model, options, unfrozen, layers), text_modules(model)
    if options.freeze_language_model or not given:
        return []
    found = target_modules(model, text, options.model_copy(update={"target_modules": given}), resumed)
    if isinstance(found, str):
        return [name for name in text if re.fullmatch(found, name)]
    spelt = ([one] if one in text else [name for name in text if is_named(name, one)] for one in found)
    of_experts = [one for one in found if any(is_named(name, one) for name in expert_layers(model))]
    return [*chain(*spelt), *of_experts]
