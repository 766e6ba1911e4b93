"""The parts of a multimodal model that text never reaches: its vision and audio towers, and their projectors."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def text_model_path(model: Any) -> str:
    """The name of the module that holds the decoder's layers. It is empty unless the model is multimodal."""
    text = model.config.get_text_config(decoder=True)
    if type(text) is type(model.config):
        return ""
    inside = (
        name
        for name, one in model.named_modules()
        if isinstance(one, PreTrainedModel) and type(one.config) is type(text)
    )
    return next(inside, "")


def side_modules(model: Any) -> list[tuple[Any, str, nn.Module]]:
    """Each with its parent and its name there."""
    found, parent = [], model
    if path := text_model_path(model):
        needed = {model.get_input_embeddings(), model.get_output_embeddings(), getattr(model, "score", None)}
        for step in path.split("."):
            others = ((name, child) for name, child in parent.named_children() if name != step)
            found += [(parent, name, child) for name, child in others if needed.isdisjoint(child.modules())]
            parent = getattr(parent, step)
    return found


def text_modules(model: Any) -> Iterator[Any]:
    beside = {module for _, _, side in side_modules(model) for module in side.modules()}
    return (module for module in model.modules() if module not in beside)
