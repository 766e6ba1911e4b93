"""An adapter between the two classes of a multimodal checkpoint: the whole model, and its text model alone."""

import copy
import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.utils.other import get_pattern_key
from torch import Tensor

from shardtune.console import say
from shardtune.model.classes import belong_to, both_classes, landmarks, layer_of, renaming
from shardtune.model.hf_compat import weightless
from shardtune.model.lora.expert_targets import is_named
from shardtune.model.lora.layers import ADAPTER
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import text_modules
from shardtune.pretrained import adapter_folder, load_config, reading


def own_and_other(base: Any, options: ModelSpec) -> tuple[Any, Any] | None:
    """The base's class and the checkpoint's other one, without weights, if it has two."""
    pair = None if options.is_classifier else both_classes(load_config(options))
    return pair and (pair if type(base) is type(pair[0]) else (pair[1], pair[0]))


def stored_tensors(path: str, base: Any, options: ModelSpec) -> tuple[dict[str, Tensor], Any]:
    """A stored adapter's, under the base's names. Also the other class, without weights, if the adapter was for it."""
    with reading("the adapter", path):
        stored: dict[str, Tensor] = dict(load_peft_weights(adapter_folder(path), device="cpu"))
    if not (pair := own_and_other(base, options)) or not belong_to(stored, pair[1], pair[0]):
        return stored, None
    rename, layers = renaming(pair[1], pair[0]), dict(pair[0].named_modules())
    theirs = dict(pair[1].named_modules())
    # A tower's tensors have no place in the text model.
    kept = [name for name in stored if layer_of(rename(name)) in layers or layer_of(name) not in theirs]
    return {rename(name): stored[name] for name in kept}, pair[1]


def convert_config(config: Any, tensors: Mapping[str, Tensor], source: Any, base: Any) -> None:
    """From the names of the `source` class to the base's, which `tensors` already have."""
    rename = renaming(source, base)
    config.target_parameters = config.target_parameters and [*map(rename, config.target_parameters)]
    stacks = tuple(f".{name}" for name in config.target_parameters or ())
    wrapped = {name.rpartition(".")[0] for name, _ in base.named_parameters() if f".{name}".endswith(stacks)}
    config.target_modules = {layer_of(name) for name in tensors if ".lora_" in name} - wrapped
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = config.modules_to_save and [
        name for given in config.modules_to_save for name in _saved_in(base, source, given)
    ]
    _match_in_both(config, source, base)


def _saved_in(base: Any, source: Any, name: str) -> list[str]:
    """PEFT saves every module whose name ends so. Where that would be others in the base, names are given whole."""
    rename = renaming(source, base)
    meant = [rename(path) for path in text_modules(source) if is_named(path, name)]
    return [name] if {*meant} == {path for path, _ in base.named_modules() if is_named(path, name)} else meant


def _start_of_names(model: Any) -> re.Pattern[str]:
    """The part in which the two classes differ."""
    head, inside = landmarks(model)
    return re.compile(rf"^{re.escape(inside)}\.|^.*\.(?={re.escape(head.rpartition('.')[2])}$)")


def _match_in_both(config: Any, source: Any, other: Any) -> None:
    """Spell out a pattern of ranks or alphas that matches other layers in the `other` class than in its `source`."""
    rename, start = renaming(source, other), _start_of_names(source)
    names = [name for name, _ in (*source.named_modules(), *source.named_parameters())]
    for field in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, field)
        keys = {name: get_pattern_key(pattern, name) for name in names}
        if any(pattern.get(key) != pattern.get(get_pattern_key(pattern, rename(name))) for name, key in keys.items()):
            spelt = {re.escape(start.sub("", name)): pattern[key] for name, key in keys.items() if key in pattern}
            setattr(config, field, spelt)


def name_for_both(model: Any, own: Any, other: Any) -> None:
    """Name a PEFT model's targets from inside the text model, so that they match in either class."""
    config, start = model.peft_config[ADAPTER], _start_of_names(own)
    if isinstance(config.target_modules, str):
        layers = model.get_base_model().named_modules()
        config.target_modules = {
            n for n, one in layers if isinstance(one, LoraLayer) and not isinstance(one, ParamWrapper)
        }
    config.target_modules = {start.sub("", name) for name in config.target_modules or ()}
    config.target_parameters = config.target_parameters and sorted(start.sub("", n) for n in config.target_parameters)
    _match_in_both(config, own, other)


def announce_classes(model: Any, own: Any, other: Any) -> None:
    """Say so if stock PEFT cannot put this adapter on the checkpoint's other class, as tried without weights."""
    config = copy.deepcopy(model.peft_config[ADAPTER])
    with weightless(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        try:
            ours, theirs = (get_peft_model(one, copy.deepcopy(config)) for one in (own, other))
            tensors = get_peft_model_state_dict(ours, save_embedding_layers=False)
            outcome = set_peft_model_state_dict(theirs, tensors)
            trained = {name for name, parameter in theirs.named_parameters() if parameter.requires_grad}
            loads = not outcome.unexpected_keys and trained.isdisjoint(outcome.missing_keys)
        except (ValueError, KeyError, RuntimeError):
            loads = False
    if not loads:
        flags = "--merge false" + " --text_only true" * (other.config.get_text_config() is other.config)
        say(
            f"The adapter is for {type(own).__name__}, and stock PEFT cannot put it on {type(other).__name__}. "
            f"The recipe export converts it, with {flags}."
        )
