"""The parts of a multimodal model beside its text model: its vision and audio towers, and their projectors."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from peft.utils.integrations import gather_params_ctx
from torch import Tensor, nn
from transformers import PreTrainedModel

OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|speech|vq")


class SideModule(NamedTuple):
    path: str
    module: Any


def side_modules(model: Any) -> list[SideModule]:
    """What stands beside the text model, and any tower inside it."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    if not config.sub_configs:
        return []
    others = tuple({type(getattr(config, name, None)) for name in config.sub_configs if OTHER_MODALITY.search(name)})
    inner = {name: one for name, one in model.named_modules() if name and isinstance(one, PreTrainedModel)}
    found = {name: module for name, module in inner.items() if type(module.config) in others}
    if type(text) is not type(config):
        path = next((name for name, module in inner.items() if type(module.config) is type(text)), None)
        steps = path.split(".") if path else []
        for depth, step in enumerate(steps):
            children = model.get_submodule(".".join(steps[:depth])).named_children()
            found |= {".".join([*steps[:depth], name]): child for name, child in children if name != step}
    needed = {model.get_input_embeddings(), model.get_output_embeddings(), getattr(model, "score", None)}
    found = {name: one for name, one in found.items() if needed.isdisjoint(one.modules()) and [*one.parameters()]}
    return [SideModule(name, one) for name, one in found.items() if not any(is_inside(name, other) for other in found)]


def is_inside(name: str, module: str) -> bool:
    return name.startswith(f"{module}.")


def text_modules(model: Any) -> dict[str, Any]:
    """All the others, by name."""
    beside = {module for side in side_modules(model) for module in side.module.modules()}
    return {name: module for name, module in model.named_modules() if module not in beside}


def set_aside(model: nn.Module, side: SideModule) -> None:
    """It stays an attribute of its parent and a part of the state dict, but `parameters` and `to` pass it by."""
    owner, _, name = side.path.rpartition(".")
    parent = model.get_submodule(owner)
    delattr(parent, name)
    vars(parent)[name] = side.module
    parent.register_state_dict_post_hook(partial(_add_to_state, name))


def _add_to_state(name: str, parent: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state.update(getattr(parent, name).state_dict(prefix=f"{prefix}{name}.", keep_vars=True))


def freeze_side_modules(model: Any, in_place: Collection[str] = (), apart: Collection[str] = ()) -> dict[str, Tensor]:
    """Also moves the towers to the host, whole. Returns all these weights there, by name. Every rank must call this.

    The projectors stay on the device, since some models call theirs on any input, unless their paths are among
    those to set `apart`. Modules with anything `in_place` are left alone.
    """
    weights, encoders = dict[str, Tensor](), [model.get_encoder(modality) for modality in ("image", "audio")]
    for side in side_modules(model):
        if any(is_inside(f"{path}.", side.path) for path in in_place):
            continue
        is_tower = side.module in encoders or any(isinstance(one, PreTrainedModel) for one in side.module.modules())
        side.module.requires_grad_(False)
        weights.update(on_the_host(side.module.named_parameters(side.path, remove_duplicate=False)))
        if is_tower or side.path in apart:
            for path, module in side.module.named_modules(prefix=side.path):
                for name, _ in [*module.named_parameters(recurse=False)]:
                    setattr(module, name, nn.Parameter(weights[f"{path}.{name}"], requires_grad=False))
            set_aside(model, side)
            side.module._apply(_on_the_host)  # its buffers
    return weights


def on_the_host(parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[tuple[str, Tensor]]:
    """Each whole. Every rank must go through them all."""
    for name, parameter in parameters:
        with gather_params_ctx(parameter, modifier_rank=None):
            whole = _on_the_host(parameter)
        yield name, whole


def _on_the_host(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_meta else tensor.detach().cpu()
