"""PEFT's configuration of the adapter: made from the options, or read from the adapter that is continued."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from peft import LoraConfig, PeftConfig
from transformers.pytorch_utils import Conv1D

from shardtune.errors import UserError, some_of
from shardtune.model.classifier_head import head_modules
from shardtune.model.lora import targets
from shardtune.model.lora.expert_targets import (
    adapt_experts,
    expert_names,
    match_stored_layers,
    routers,
)
from shardtune.model.lora.factors import KEEPS_BASE
from shardtune.model.lora.vision_targets import text_targets, vision_targets
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import text_modules
from shardtune.model.vision import Parts, modules_of
from shardtune.options.model import splits_base
from shardtune.pretrained import beside_adapter, reading, reads_both_ways

_CONFIG_FIELDS = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def new_config(
    model: Any,
    options: ModelSpec,
    resumed: Mapping[str, Any] | None,
    with_towers: bool = False,
    unfrozen: Parts | None = None,
) -> Any:
    """PEFT passes over a name that matches nothing as long as another matches, so each is checked here.

    `resumed` is the config in the checkpoint that the run goes on from. That run may have adapted the towers too.
    """
    modules = dict(model.named_modules()) if with_towers else text_modules(model)
    layers, whole = vision_targets(unfrozen := unfrozen or {}, options)
    if unfrozen:
        chosen: str | list[str] = text_targets(model, options, resumed, unfrozen, layers) + layers
        modules |= modules_of([part for own in unfrozen.values() for part in own])
    else:
        chosen = targets.target_modules(model, modules, options, resumed)
    if not (chosen or options.target_parameters):
        raise UserError(
            "With the language model frozen and the rest trained whole, no layer is left to adapt. Give "
            "--finetuning_type full, which then trains just those parts."
        )
    saved = [*targets.modules_to_save(model, modules, options), *_trained_whole(model, options), *whole]
    settings = {field: getattr(options, name) for name, field in _CONFIG_FIELDS.items()}
    if float(options.lora_alpha).is_integer():
        settings["lora_alpha"] = int(options.lora_alpha)
    config = LoraConfig(
        task_type=_task_type(model, options),
        target_modules=chosen,
        target_parameters=targets.target_parameters(modules, options),
        exclude_modules=routers(model) + targets.refused_by_peft(model, options) or None,
        modules_to_save=[*dict.fromkeys(saved)] or None,
        # The other initialisations are applied afterwards, in fp32, and must not run again when the result is loaded.
        init_lora_weights={"false": False, "gaussian": "gaussian"}.get(options.init_weights, True),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=options.model_revision,
        **settings,
    )
    if not with_towers:
        targets.exclude_towers(config, model, unfrozen)
    # A run that began when these names missed the experts goes on without them.
    if (
        not isinstance(config.target_modules, str)
        and options.is_plain_lora
        and (not resumed or resumed.get("target_parameters"))
    ):
        adapt_experts(config, model)
    return config


def _task_type(model: Any, options: ModelSpec) -> str | None:
    """PEFT has none for masked prediction."""
    return "SEQ_CLS" if options.is_classifier else None if reads_both_ways(model.config) else "CAUSAL_LM"


def _trained_whole(model: Any, options: ModelSpec) -> list[str]:
    return [*head_modules(model), *model.new_modules] if options.is_classifier else []


def stored_config(model: Any, options: ModelSpec) -> Any:
    """The continued adapter's own configuration. An option that asks for another is refused."""
    path = str(options.adapter_name_or_path)
    with reading("the adapter", path):
        stored = beside_adapter(path, "adapter_config.json")
        config = PeftConfig.from_pretrained(os.path.dirname(stored) if stored else path)
    if not isinstance(config, LoraConfig):
        raise UserError(f"{path} is a {config.peft_type.value} adapter. Only LoRA and DoRA can be continued.")
    unusual = [f.name for f in dataclasses.fields(config) if f.metadata.get("is_lora_variant") and f.name != "use_dora"]
    for name in (*unusual, "lora_bias", "layer_replication"):
        if getattr(config, name):
            raise UserError(f"{path} uses PEFT's {name}, which shardtune cannot train.")
    start = str(config.init_lora_weights).lower()
    if start not in (*KEEPS_BASE, "pissa", "olora") or (splits_base(start) and options.quantization_bit):
        raise UserError(
            f"{path} was trained on base weights that {start} changed, and they cannot be made again. Convert it with "
            "PEFT's path_initial_model_for_weight_conversion, or set its init_lora_weights to true and give the "
            "changed base as the model."
        )

    task = _task_type(model, options)
    if (config.task_type == "SEQ_CLS") != (task == "SEQ_CLS"):
        raise UserError(
            f"{path} is {'not ' * (task == 'SEQ_CLS')}a classifier's adapter, so this recipe cannot continue it. "
            "Merge it with the recipe export, and give the result as the model."
        )
    if lacking := [
        n
        for n in getattr(model, "new_modules", ())
        if not any(f".{n}".endswith(f".{saved}") for saved in config.modules_to_save or ())
    ]:
        raise UserError(f"Neither {path} nor the model has weights for {some_of(lacking)}.")

    own = {name: getattr(config, field) for name, field in _CONFIG_FIELDS.items()}
    own |= {
        "target_modules": config.target_modules,
        "target_parameters": config.target_parameters or (),
        "modules_to_save": config.modules_to_save or (),
        "init_weights": start,
    }
    for name, value in own.items():
        asked = getattr(options, name)
        same = set(asked) == set(value or ()) if isinstance(asked, tuple) else asked == value
        if not same and (options.given(name) if name in _CONFIG_FIELDS else options.changed(name)):
            shown = some_of(sorted(value)) if isinstance(value, set) else value
            raise UserError(f"{name} is {asked}, but {path} has {shown}, and is continued as it is. Leave {name} out.")
    if {*expert_names(model)} & {*(config.target_modules or ())}:
        match_stored_layers(config, path)
    config.inference_mode = False
    config.revision = options.model_revision
    return config
