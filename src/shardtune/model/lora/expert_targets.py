"""What an adapter's target names mean in a mixture of experts.

Experts are stacked in one parameter, which PEFT finds by the names that their layers once had. Shared experts and dense
layers still have those names, so a short one means both.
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

from shardtune.model.experts import has_stacked_experts


def is_router(module: nn.Module) -> bool:
    """Some pass for a linear layer, but return their choices too, and PEFT could not add to that."""
    return isinstance(module, nn.Linear) and "Router" in type(module).__name__


def routers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if is_router(module)]


def expert_names(model: Any) -> list[str]:
    """Of a model that has no adapter yet. There are none where PEFT does not know the family."""
    for names in (["gate_proj", "up_proj", "down_proj"], ["w1", "w2", "w3"]) if has_stacked_experts(model) else ():
        trial = LoraConfig(target_modules=names)
        convert_peft_config_for_transformers(trial, model, None)
        if trial.target_parameters:
            return names
    return []


def matching_layers(model: Any, pattern: str) -> list[str]:
    """Whole names, such as `...experts.down_proj`. PEFT would keep their last part, and so adapt every layer."""
    names, own = [name for name, _ in model.named_modules()], expert_names(model)
    names += [f"{path}.{name}" for path in names if path.endswith(".experts") for name in own]
    return [name for name in names if re.fullmatch(pattern, name)]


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
