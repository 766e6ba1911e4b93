"""A classifier's head: which modules it is, which labels it has, and how it starts."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.integrations import gather_params_ctx
from torch import nn

from shardtune.console import say, warn
from shardtune.errors import UserError, some_of
from shardtune.options.recipes import RecipeOptions
from shardtune.pretrained import adapter_json, load_config


def head_modules(model: Any) -> list[str]:
    """The children that have weights, apart from the backbone."""
    return [name for name, child in model.named_children() if child is not model.base_model and [*child.parameters()]]


def poolers(model: Any) -> list[str]:
    """BERT keeps this layer of its head inside the backbone."""
    return [f"{model.base_model_prefix}.pooler"] if getattr(model.base_model, "pooler", None) is not None else []


def adapter_labels(adapter: str) -> list[str] | None:
    names = adapter_json(adapter, "config.json").get("id2label")
    return [names[key] for key in sorted(names, key=int)] if names else None


def _model_labels(config: Any) -> list[str] | None:
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    return [str(config.id2label[number]) for number in range(config.num_labels)] if is_classifier else None


def _are_ids(found: Sequence[str], known: Sequence[str]) -> bool:
    """Without the highest, they are more likely those of another task."""
    ids = [*map(str, range(len(known)))]
    return ids[-1] in found and {*found} <= {*ids} and not any(name.lstrip("-").isdecimal() for name in known)


def class_ids(labels: Sequence[str], found: Sequence[str]) -> dict[str, int]:
    """By the ways in which a row may name each class."""
    by_number = {str(number): number for number in range(len(labels))} if _are_ids(found, labels) else {}
    return by_number | {name: number for number, name in enumerate(labels)}


def choose_labels(options: RecipeOptions, found: Sequence[str]) -> list[str]:
    """The classes in the order of their ids: those of a head that knows all the data's, or else the data's."""
    source = options.adapter_name_or_path
    known = adapter_labels(source) if source else _model_labels(load_config(options))
    if known and {*found} <= {*known}:
        say(f"The head of {source or options.model_name_or_path} is trained further, with its {len(known)} labels.")
        return known
    if known and _are_ids(found, known):
        say(f"The labels are taken as the ids of the head of {source or options.model_name_or_path}: {some_of(known)}.")
        return [name.removeprefix("LABEL_") for name in known]
    if known and source:
        raise UserError(
            f"{source} has no label {some_of(name for name in found if name not in known)}. It has {some_of(known)}."
        )
    if source:
        warn(f"{source} does not name its labels, so its head is taken to have the data's, in order: {some_of(found)}.")
    if len(found) < 2:
        hint = " The first max_samples rows may all be of one class." if options.max_samples else ""
        raise UserError(f"Every training row has the label {found[0]!r}, and a classifier needs two.{hint}")
    return [*found]


def fit_head(model: Any, labels: Sequence[str], padding: int | None, seed: int) -> None:
    """Give the model these labels, and start what is new of its head from the seed alone. Every rank must call this."""
    config, new = model.config, [model.get_submodule(name) for name in model.new_modules]
    known = _model_labels(config)
    if known != [*labels] and [*map(str, range(len(known or ())))] != [*labels]:  # numbers stand for the stored ids
        layers = [
            (name, layer)
            for top in head_modules(model)
            for name, layer in model.get_submodule(top).named_modules(prefix=top)
        ]
        name, last = [(name, layer) for name, layer in layers if isinstance(layer, nn.Linear)][-1]
        new.append(
            nn.Linear(last.in_features, len(labels), last.bias is not None, last.weight.device, last.weight.dtype)
        )
        model.set_submodule(name, new[-1])
        if known:
            say(f"The model's {name} is for other labels ({some_of(known, 3)}), so it starts anew.")
    config.id2label, config.label2id = dict(enumerate(labels)), {name: number for number, name in enumerate(labels)}
    config.problem_type, model.num_labels = "single_label_classification", len(labels)
    config.architectures = [type(model).__name__]
    if padding is not None:  # a decoder is read at the last token that is not this one
        config.get_text_config().pad_token_id = padding

    generator = torch.Generator().manual_seed(seed)
    spread = getattr(config.get_text_config(), "initializer_range", None) or 0.02
    inside = {layer for module in new for layer in module.modules()}
    for layer in (layer for layer in model.modules() if layer in inside):
        with gather_params_ctx([*layer.parameters(recurse=False)]), torch.no_grad():
            for name, parameter in layer.named_parameters(recurse=False):
                if parameter.ndim > 1:  # on the CPU, so that it is the same on every cluster
                    parameter.copy_(torch.randn(parameter.shape, generator=generator, device="cpu") * spread)
                else:
                    parameter.fill_(name == "weight")
