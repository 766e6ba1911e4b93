"""The layers that the options name, in the form that PEFT takes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardtune.console import say, warn
from shardtune.errors import UserError, some_of, suggestion
from shardtune.model.classes import renaming
from shardtune.model.experts import has_stacked_experts
from shardtune.model.lora.expert_targets import (
    expert_layers,
    expert_names,
    is_named,
    is_router,
    names_no_layer,
)
from shardtune.model.lora.two_classes import own_and_other
from shardtune.model.quantization import is_foreign, is_quantised
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import side_modules, text_modules
from shardtune.model.vision import Parts, frozen_paths, modules_of, vision_parts, vision_sides
from shardtune.options.model import ALL_LINEAR
from shardtune.pretrained import reads_both_ways
from shardtune.shapes import whole_shape


def exclude_towers(config: Any, model: Any, unfrozen: Parts | None = None) -> None:
    """They may have layers of the targets' names, which stock PEFT would adapt on loading."""
    if sides := [rf"{re.escape(path)}(\..*)?" for path in frozen_paths(model, unfrozen or {})]:
        before = config.exclude_modules or []
        others = [before] if isinstance(before, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(before)]
        config.exclude_modules = "|".join([*others, *(side for side in sides if side not in "".join(others))])


def modules_to_save(model: Any, modules: Mapping[str, Any], options: ModelSpec) -> Iterator[str]:
    """PEFT takes every module whose name ends so, even an excluded one. If a tower has one, names are given whole."""
    for name in _in_this_class(model, options, options.modules_to_save):
        if not any(is_named(path, name) for path in modules):
            _refuse_frozen(model, name, "modules_to_save", options)
        found = _named(modules, name, "modules_to_save")
        if any(is_quantised(part) or is_foreign(part) for module in found for part in module.modules()):
            raise UserError(f"modules_to_save: {name} is quantised, and cannot be trained whole.")
        in_a_tower = any(is_named(path, name) and path not in modules for path, _ in model.named_modules())
        yield from (path for path in modules if is_named(path, name)) if in_a_tower else [name]


def _refuse_frozen(model: Any, name: str, option: str, options: ModelSpec) -> None:
    """For a name that is of none of the modules to choose from, if it is of one that images go through."""
    if not options.processor:
        return
    for part, own in vision_parts(model).items():
        if any(is_named(path, name) for path in modules_of(own)):
            raise UserError(f"{option}: {name} is frozen. Give --freeze_{part} false.")
    if any(is_named(side.path, name) for side in vision_sides(model)):
        raise UserError(f"{option}: {name} holds both the vision tower and the projector. Name the modules within it.")


def _in_this_class(model: Any, options: ModelSpec, names: Sequence[str]) -> list[str]:
    """A whole name may be that in the checkpoint's other class."""
    if not (any("." in name for name in names) and (pair := own_and_other(model, options))):
        return [*names]
    own, rename = dict(model.named_modules()) | dict(model.named_parameters()), renaming(pair[1], pair[0])
    return [rename(name) if name not in own and rename(name) in own else name for name in names]


def target_parameters(modules: Mapping[str, Any], options: ModelSpec) -> list[str] | None:
    own = (named for path, module in modules.items() for named in module.named_parameters(path, recurse=False))
    matrices = {name: len(whole_shape(weight)) for name, weight in own if len(whole_shape(weight)) in (2, 3)}
    for target in options.target_parameters:
        if not any(is_named(name, target) for name in matrices):
            known = dict.fromkeys(
                ".".join(name.split(".")[-2:]) for name in sorted(matrices, key=lambda n: -matrices[n])
            )
            raise UserError(
                f"target_parameters: the model has no matrix {target!r}.{suggestion(target, known)} "
                f"It has {some_of(known, 12)}."
            )
    return [*options.target_parameters] or None


def target_modules(
    model: Any, modules: Mapping[str, Any], options: ModelSpec, resumed: Mapping[str, Any] | None
) -> str | list[str]:
    targets, experts = options.target_modules, expert_layers(model)
    if targets == ALL_LINEAR:
        return _all_linear(model, options)
    if isinstance(targets, tuple):
        targets = tuple(_in_this_class(model, options, targets))
        for name in targets:
            is_of_experts = any(is_named(layer, name) for layer in experts)
            if not (is_of_experts or any(is_named(path, name) for path in modules)):
                _refuse_frozen(model, name, "target_modules", options)
            if experts and name in ("gate_proj", "w1") and not any(is_named(one, name) for one in (*experts, *modules)):
                raise UserError(f"target_modules: this model's experts have no gate projection. Leave {name} out.")
            if not is_of_experts and all(map(is_router, _named(modules, name, "target_modules", experts))):
                raise UserError(f"target_modules: {name} is a router that also chooses experts, and takes no adapter.")
        found = {target: [name for name in (*modules, *experts) if is_named(name, target)] for target in targets}
        as_given: str | list[str] = [*targets]
    else:
        found = {targets: _matching(model, [*modules, *experts], options, targets)}
        # A run that began with PEFT's wider reading of the pattern goes on with it.
        is_wider = expert_names(model) and resumed and names_no_layer(resumed)
        is_literal = not experts and any(re.fullmatch(targets, name) for name in modules)
        as_given = targets if is_wider or is_literal else _spelt_once(found[targets], model, modules)
    misses_experts = not options.is_plain_lora or (resumed and not resumed.get("target_parameters"))
    if not misses_experts or all(name in modules for names in found.values() for name in names):
        return as_given
    why = "PEFT adapts stacked experts only with plain LoRA, not with use_dora, lora_dropout, pissa, olora or loftq"
    if lone := [target for target, names in found.items() if modules.keys().isdisjoint(names)]:
        raise UserError(f"target_modules: {lone[0]} names only the routed experts, and {why}.")
    if not options.is_plain_lora:
        warn(f"target_modules also names the routed experts, which stay frozen: {why}.")
    return [name for names in found.values() for name in names if name in modules]


def _matching(model: Any, names: Sequence[str], options: ModelSpec, pattern: str) -> list[str]:
    """Whole names, such as `...experts.down_proj`. The pattern may be written for the checkpoint's other class."""
    matches = [name for name in names if re.fullmatch(pattern, name)]
    if not matches and (pair := own_and_other(model, options)):
        rename = renaming(*pair)
        matches = [name for name in names if re.fullmatch(pattern, rename(name))]
    if not matches:
        raise UserError(
            f"target_modules: the pattern {pattern!r} matches the whole name of no module that text reaches. "
            f"The linear layers: {some_of(_linear_layers(model), 4)}."
        )
    return matches


def _spelt_once(matches: Sequence[str], model: Any, modules: Mapping[str, Any]) -> list[str]:
    """An expert's layer has two names. PEFT's is kept where it knows one, since it would adapt the layer anyway."""
    known, experts = expert_names(model), expert_layers(model)
    by_peft = {experts[name] for name in matches if name in experts and name.rpartition(".")[2] in known}
    return [
        name for name in matches if name in modules or name.rpartition(".")[2] in known or experts[name] not in by_peft
    ]


def _all_linear(model: Any, options: ModelSpec) -> str | list[str]:
    if has_stacked_experts(model) and options.is_plain_lora and not (expert_names(model) or options.target_parameters):
        say(
            f"As in PEFT, all-linear does not reach the stacked experts of {model.config.model_type} models. To adapt "
            "them, name gate_proj, up_proj and down_proj in target_modules, or give target_parameters."
        )
    if has_stacked_experts(model) and not options.is_plain_lora:
        say("PEFT adapts stacked experts with plain LoRA only, so all-linear leaves them frozen.")
    elif not (side_modules(model) or reads_both_ways(model.config) or any(map(is_foreign, model.modules()))):
        return ALL_LINEAR
    return _linear_layers(model)


def refused_by_peft(model: Any, options: ModelSpec) -> list[str]:
    """PEFT's own all-linear picks these layers, and then refuses them."""
    is_mamba = model.config.get_text_config().model_type in (
        "falcon_h1",
        "falcon_mamba",
        "mamba",
        "mamba2",
        "nemotron_h",
    )
    return ["out_proj"] * (is_mamba and options.target_modules == ALL_LINEAR)


def _linear_layers(model: Any) -> list[str]:
    """Those of the text's backbone: not the head, nor a tower."""
    backbone = model.base_model if reads_both_ways(model.config) or getattr(model, "is_classifier", False) else model
    new = (layer for name in getattr(model, "new_modules", ()) for layer in model.get_submodule(name).modules())
    inside = set(backbone.modules()) - {model.get_output_embeddings(), *new}
    linear = (
        name for name, one in text_modules(model).items() if isinstance(one, nn.Linear | Conv1D) or is_foreign(one)
    )
    return [name for name in linear if model.get_submodule(name) in inside]


def _named(modules: Mapping[str, Any], wanted: str, option: str, others: Iterable[str] = ()) -> list[nn.Module]:
    if found := [module for name, module in modules.items() if is_named(name, wanted)]:
        return found
    names = (*(name for name, module in modules.items() if [*module.parameters(recurse=False)]), *others)
    leaves = [leaf for leaf in dict.fromkeys(name.rpartition(".")[2] for name in names) if leaf != "experts"]
    raise UserError(f"{option}: the model has no {wanted!r}.{suggestion(wanted, leaves)} It has {some_of(leaves, 20)}.")
