"""Which class a checkpoint loads as. Some multimodal ones have two: the whole model, and its text model alone.

The two give their layers different names, so an adapter or a training checkpoint belongs to one of them.
"""

import copy
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from shardtune.errors import UserError
from shardtune.model.hf_compat import weightless
from shardtune.options.model import PretrainedOptions
from shardtune.pretrained import processor_paths

_MULTIMODAL = (
    (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    (transformers.AutoModelForMultimodalLM, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING),
)
_ADAPTER_PART = re.compile(r"^base_model\.model\.|\.(lora_|modules_to_save\.|original_module\.).*|\.base_layer")


def _multimodal(config: Any) -> tuple[Any, Any]:
    """The Auto class and the class of the whole model, if it is multimodal and predicts the next token."""
    for auto, mapping in () if config.is_encoder_decoder else _MULTIMODAL:
        if type(config) in mapping and (kind := mapping[type(config)]).forward is not nn.Module.forward:
            return auto, kind
    return None, None


def _causal(config: Any) -> Any:
    mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return mapping.get(type(config), None)


def next_token_class(config: Any, text_only: bool) -> Any:
    """The Auto class that gives the class that the config names, or with `text_only` its text model."""
    causal, (auto, whole), own_code = _causal(config), _multimodal(config), getattr(config, "auto_map", ())
    if "AutoModelForCausalLM" in own_code:
        return transformers.AutoModelForCausalLM
    if causal and (text_only or whole in (None, causal) or causal.__name__ in (config.architectures or ())):
        return transformers.AutoModelForCausalLM
    if not (auto := next((one for one, _ in _MULTIMODAL if one.__name__ in own_code), auto)):
        raise UserError(
            f"{config.name_or_path} is a {config.model_type} model, for which Transformers has no class that predicts "
            "the next token of a text. Choose a causal language model, or a multimodal model that has one inside."
        )
    if text_only:
        raise UserError(f"AutoModelForCausalLM cannot load a {config.model_type} model. Leave text_only out.")
    return auto


def both_classes(config: Any) -> tuple[Any, Any] | None:
    """The whole model and the text model, on the meta device, if the config is for both."""
    text, (_, whole) = _causal(config), _multimodal(config)
    if not (text and whole) or text is whole or config.get_text_config() is config:
        return None
    with weightless():
        is_plain = text.config_class is not type(config)
        return whole(copy.deepcopy(config)), text(copy.deepcopy(config.get_text_config() if is_plain else config))


def layer_of(tensor: str) -> str:
    """The name of the base model's module that a weight or an adapter's tensor belongs to."""
    name = _ADAPTER_PART.sub("", tensor)
    return name if re.search(r"\.(lora_|modules_to_save\.|original_module\.)", tensor) else name.rpartition(".")[0]


def belong_to(tensors: Iterable[str], model: Any, other: Any) -> bool:
    """Whether these names are the model's, and not those of its `other` class."""
    layers = {*map(layer_of, tensors)}
    own, theirs = (layers & dict(one.named_modules()).keys() for one in (model, other))
    return len(own) > len(theirs)


def landmarks(model: Any) -> list[str]:
    """The names of the output head, and of the module that holds the embeddings and the layers."""
    names = {module: name for name, module in model.named_modules()}
    return [names[model.get_output_embeddings()], names[model.get_input_embeddings()].rpartition(".")[0]]


def renaming(source: Any, target: Any) -> Callable[[str], str]:
    """From one class's name of a module or a tensor to the other's. What has no such name stays as it is."""
    pairs = [*zip(landmarks(source), landmarks(target), strict=True)]

    def rename(name: str) -> str:
        for old, new in pairs:
            if found := re.match(rf"(base_model\.model\.)?{re.escape(old)}(?=\.|$)", name):
                return f"{found[1] or ''}{new}{name[found.end() :]}"
        return name

    return rename


def processor_files(model: Any, options: PretrainedOptions) -> dict[str, bytes]:
    """By name: those that a server needs beside a multimodal model."""
    paths = map(Path, processor_paths(options) if model.config.sub_configs else ())
    return {path.name: path.read_bytes() for path in paths}
