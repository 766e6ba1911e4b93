"""PEFT's configuration of the adapter: made from the options, or read from the adapter that is continued."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from peft import LoraConfig, PeftConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardtune.console import say
from shardtune.errors import UserError, some_of, suggestion
from shardtune.model.classifier_head import head_modules
from shardtune.model.experts import has_stacked_experts
from shardtune.model.lora.expert_targets import (
    expert_names,
    is_router,
    match_stored_layers,
    matching_layers,
    names_no_layer,
    routers,
)
from shardtune.model.lora.factors import KEEPS_BASE
from shardtune.model.quantization import is_quantised
from shardtune.model.spec import ModelSpec
from shardtune.options.model import ALL_LINEAR, splits_base
from shardtune.pretrained import beside_adapter, reading, reads_both_ways

_CONFIG_FIELDS = {
    "lora_rank": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def new_config(model: Any, options: ModelSpec, resumed: Mapping[str, Any] | None = None) -> Any:
    """PEFT passes over a name that matches nothing as long as another matches, so each is checked here.

    `resumed` is the config in the checkpoint that the run goes on from.
    """
    for name in options.modules_to_save:
        if any(is_quantised(part) for module in _named(model, name, "modules_to_save") for part in module.modules()):
            raise UserError(f"modules_to_save: {name} is quantised, and cannot be trained whole.")
    settings = {field: getattr(options, name) for name, field in _CONFIG_FIELDS.items()}
    if float(options.lora_alpha).is_integer():
        settings["lora_alpha"] = int(options.lora_alpha)
    return LoraConfig(
        task_type=_task_type(model, options),
        target_modules=_targets(model, options, resumed),
        exclude_modules=routers(model) + _refused_by_peft(model, options) or None,
        modules_to_save=[*dict.fromkeys((*options.modules_to_save, *_trained_whole(model, options)))] or None,
        # The other initialisations are applied afterwards, in fp32, and must not run again when the result is loaded.
        init_lora_weights={"false": False, "gaussian": "gaussian"}.get(options.init_weights, True),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        revision=options.model_revision,
        **settings,
    )


def _task_type(model: Any, options: ModelSpec) -> str | None:
    """PEFT has none for masked prediction."""
    return "SEQ_CLS" if options.is_classifier else None if reads_both_ways(model.config) else "CAUSAL_LM"


def _trained_whole(model: Any, options: ModelSpec) -> list[str]:
    return [*head_modules(model), *model.new_modules] if options.is_classifier else []


def _targets(model: Any, options: ModelSpec, resumed: Mapping[str, Any] | None) -> str | list[str]:
    targets = options.target_modules
    if isinstance(targets, tuple):
        experts = expert_names(model)
        for name in targets:
            if name not in experts and all(map(is_router, _named(model, name, "target_modules", experts))):
                raise UserError(f"target_modules: {name} is a router that also chooses experts, and takes no adapter.")
        return list(targets)
    if targets != ALL_LINEAR:
        if not (matches := matching_layers(model, targets)):
            raise UserError(
                f"target_modules: the pattern {targets!r} matches the whole name of no module. "
                f"The linear layers: {some_of(_linear_layers(model), 4)}."
            )
        # A run that began with PEFT's wider reading of the pattern goes on with it.
        return matches if expert_names(model) and not (resumed and names_no_layer(resumed)) else targets

    plain = not (options.use_dora or options.lora_dropout or options.init_weights not in ("true", "false", "gaussian"))
    if has_stacked_experts(model) and plain and not expert_names(model):
        say(f"PEFT finds no stacked experts in {model.config.model_type} models, so all-linear leaves them frozen.")
    if has_stacked_experts(model) and not plain:
        say("PEFT adapts stacked experts with plain LoRA only, so all-linear leaves the experts and routers frozen.")
    elif model.config.get_text_config() is model.config and not reads_both_ways(model.config):
        return ALL_LINEAR
    return _linear_layers(model)


def _refused_by_peft(model: Any, options: ModelSpec) -> list[str]:
    """PEFT's own all-linear picks these layers, and then refuses them."""
    is_mamba = model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
    return ["out_proj"] * (is_mamba and options.target_modules == ALL_LINEAR)


def _linear_layers(model: Any) -> list[str]:
    """Those of the text's backbone: not the head, nor a vision tower, which text never reaches."""
    backbone = model.base_model if reads_both_ways(model.config) else model.get_decoder()
    new = (layer for name in getattr(model, "new_modules", ()) for layer in model.get_submodule(name).modules())
    inside = set(backbone.modules()) - {model.get_output_embeddings(), *new}
    return [
        name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear | Conv1D)
    ]


def _named(model: nn.Module, wanted: str, option: str, others: Sequence[str] = ()) -> list[nn.Module]:
    modules = dict(model.named_modules())
    found = [module for name, module in modules.items() if name == wanted or name.endswith(f".{wanted}")]
    if not found:
        leaves = dict.fromkeys(
            name.rpartition(".")[0].rpartition(".")[2] for name, _ in model.named_parameters(remove_duplicate=False)
        )
        leaves = {leaf: None for leaf in (*leaves, *others) if leaf != "experts"}
        raise UserError(
            f"{option}: the model has no {wanted!r}.{suggestion(wanted, leaves)} It has {some_of(leaves, 20)}."
        )
    return found


def stored_config(model: Any, options: ModelSpec) -> Any:
    """The continued adapter's own configuration. An option that asks for another is refused."""
    path = str(options.adapter_name_or_path)
    with reading("the adapter", path):
        stored = beside_adapter(path, "adapter_config.json")
        config = PeftConfig.from_pretrained(os.path.dirname(stored) if stored else path)
    if not isinstance(config, LoraConfig):
        raise UserError(f"{path} is a {config.peft_type.value} adapter. Only LoRA and DoRA can be continued.")
    unusual = [f.name for f in dataclasses.fields(config) if f.metadata.get("is_lora_variant") and f.name != "use_dora"]
    for name in (*unusual, "lora_bias", "layer_replication", "trainable_token_indices"):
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
