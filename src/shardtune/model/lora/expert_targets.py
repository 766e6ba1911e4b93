"""What an adapter's target names mean in a mixture of experts.

Experts are stacked in one parameter, and go by the names that their layers once had. Shared experts and dense layers
still have those names, so a short one means both. PEFT reads them so in some families, and this module in the rest.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft import LoraConfig
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors import SafetensorError, safe_open
from torch import nn

from shardtune.errors import UserError
from shardtune.model.experts import has_stacked_experts, stacks

_SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_GATE_AND_UP = ("gate_proj", "up_proj")
# What each stack holds, by its own name or else by that of its module.
_HOLDS = {
    **{name: (name,) for name in _SYNONYMS.values()},
    **dict.fromkeys(("gate_up_proj", "input_linear", "fc1"), _GATE_AND_UP),
    **dict.fromkeys(("output_linear", "fc2"), ("down_proj",)),
}


def is_router(module: nn.Module) -> bool:
    """Some pass for a linear layer, but return their choices too, and PEFT could not add to that."""
    return isinstance(module, nn.Linear) and "Router" in type(module).__name__


def _is_bare_router(module: nn.Module) -> bool:
    """One that holds its matrix itself, and is no linear layer."""
    return "Router" in type(module).__name__ and not is_router(module) and "weight" in module._parameters


def routers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if is_router(module)]


def expert_layers(model: nn.Module) -> dict[str, tuple[str, tuple[str, ...]]]:
    """By a whole name such as `...experts.up_proj`: the parameter that has this layer, and all the layers in it."""
    found = {}
    for path, _, names in stacks(model):
        for name in names:
            owner, _, leaf = (path if name == "weight" else f"{path}.{name}").rpartition(".")
            held = _HOLDS.get(leaf, ())
            for layer in (*held, *(old for old, new in _SYNONYMS.items() if new in held)):
                found[f"{owner}.{layer}"] = f"{path}.{name}", held
    return found


def adapt_experts(config: Any, model: Any) -> None:
    """Turn the targets that PEFT would not take for experts into `target_parameters`, as PEFT does with the others.

    A stack of gate and up projections gets twice the rank and alpha, which is what the two layers would have had.
    """
    known, layers, modules = expert_names(model), expert_layers(model), [name for name, _ in model.named_modules()]
    bare_routers = [] if known else [name for name, module in model.named_modules() if _is_bare_router(module)]
    chosen: dict[tuple[str, tuple[str, ...]], set[str]] = {}
    for target in [name for name in config.target_modules if name.rpartition(".")[2] not in known]:
        matches = [name for name in layers if is_named(name, target)]
        for name in matches:
            leaf = name.rpartition(".")[2]
            chosen.setdefault(layers[name], set()).add(_SYNONYMS.get(leaf, leaf))
        gates = [name for name in bare_routers if is_named(name, target)]
        chosen |= {(f"{name}.weight", ()): set() for name in gates}
        if (matches or gates) and all(name in gates for name in modules if is_named(name, target)):
            config.target_modules.remove(target)
    for (parameter, held), asked in chosen.items():
        if missing := {*held} - asked:
            raise UserError(
                f"target_modules: the experts' {asked.pop()} and {missing.pop()} are one tensor. Name both."
            )
        if len(held) > 1:
            pattern = re.escape(_last_parts(parameter))
            config.rank_pattern[pattern], config.alpha_pattern[pattern] = 2 * config.r, 2 * config.lora_alpha
    if parameters := {parameter for parameter, _ in chosen}:
        every = (*(parameter for parameter, _ in layers.values()), *(f"{name}.weight" for name in bare_routers))
        left_out = {_last_parts(parameter) for parameter in every if parameter not in parameters}
        short = {name if _last_parts(name) in left_out else _last_parts(name) for name in parameters}
        config.target_parameters = sorted({*short, *(config.target_parameters or ())})


def _last_parts(name: str) -> str:
    """From after the layer's number."""
    return re.sub(r".*\.[0-9]+\.", "", name)


def is_named(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def expert_names(model: Any) -> list[str]:
    """Those by which PEFT itself finds the experts of a model with no adapter yet. Many families have none."""
    for names in (["gate_proj", "up_proj", "down_proj"], ["w1", "w2", "w3"]) if has_stacked_experts(model) else ():
        trial = LoraConfig(target_modules=names)
        convert_peft_config_for_transformers(trial, model, None)
        if trial.target_parameters:
            return names
    return []


def names_no_layer(stored: Mapping[str, Any]) -> bool:
    """Whether an adapter's config has such last parts alone."""
    return not re.search(r"\b[0-9]+\.", str([stored.get("target_modules"), stored.get("target_parameters")]))


def spell_out(config: Any, adapted: nn.Module, asked: Collection[str]) -> None:
    """Undo PEFT's shortening of a long list of targets, whose short names would take in the experts on loading."""
    if not {*config.target_modules} <= {*asked}:
        layers = ((path, layer) for path, layer in adapted.named_modules() if isinstance(layer, LoraLayer))
        config.target_modules = {path for path, layer in layers if not isinstance(layer, ParamWrapper)}


def match_stored_layers(config: Any, folder: str) -> None:
    """For an adapter that was saved with such shortened names, and has no weights for the experts."""
    with suppress(OSError, SafetensorError), safe_open(Path(folder, SAFETENSORS_WEIGHTS_NAME), "pt") as file:
        names = [name.removeprefix("base_model.model.") for name in file.keys() if ".lora_" in name]  # noqa: SIM118
        if not (config.target_parameters or any(".experts." in name for name in names)):
            config.target_modules = {name.partition(".lora_")[0] for name in names}
