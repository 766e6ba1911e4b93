"""The parts of a model that images go through: which of them a run trains, and where the frozen ones are kept."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from shardtune.console import warn
from shardtune.errors import UserError, some_of
from shardtune.model.classes import layer_of
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import SideModule, is_inside, side_modules
from shardtune.options.model import PROJECTOR, TOWER, VisionOptions
from shardtune.shapes import PART

Parts = dict[str, list[SideModule]]  # by TOWER and PROJECTOR
_OF_SOUND, _INNER_PROJECTOR = re.compile("audio|speech"), re.compile("merger")  # Qwen's tower holds its projectors
_RECORD = "shardtune_vision"


def vision_sides(model: Any) -> list[SideModule]:
    return [side for side in side_modules(model) if not _OF_SOUND.search(side.path)]


def vision_parts(model: Any) -> Parts:
    parts, tower = {TOWER: list[SideModule](), PROJECTOR: list[SideModule]()}, model.get_encoder("image")
    for side in vision_sides(model):
        children = [SideModule(f"{side.path}.{name}", child) for name, child in side.module.named_children()]
        inner = [child for child in children if _INNER_PROJECTOR.search(child.path.rpartition(".")[2])]
        if tower not in side.module.modules():
            parts[PROJECTOR].append(side)
        elif inner:
            parts[PROJECTOR] += inner
            parts[TOWER] += [child for child in children if child not in inner]
        else:
            parts[TOWER].append(side)
    return parts


def unfrozen_parts(model: Any, options: VisionOptions) -> Parts:
    parts = vision_parts(model) if options.unfrozen_parts else {}
    if lacking := [name for name in options.unfrozen_parts if not parts[name]]:
        raise UserError(f"freeze_{lacking[0]} is false, and {type(model).__name__} has no such part that is known.")
    return {name: parts[name] for name in options.unfrozen_parts}


def modules_of(parts: list[SideModule]) -> dict[str, nn.Module]:
    return {name: module for part in parts for name, module in part.module.named_modules(prefix=part.path)}


def frozen_paths(model: Any, unfrozen: Parts) -> Iterator[str]:
    """Of all beside the text model that is not among these parts."""
    trained = [part.path for own in unfrozen.values() for part in own]
    for side in side_modules(model):
        if any(is_inside(path, side.path) for path in trained):
            children = (f"{side.path}.{name}" for name, _ in side.module.named_children())
            yield from (path for path in children if path not in trained)
        elif side.path not in trained:
            yield side.path


def reach(tensors: Iterable[str], paths: Collection[str]) -> bool:
    """Whether any of these weights, of a model or of its adapter, is of a module at one of the paths."""
    return any(is_inside(f"{layer_of(name)}.", path) for name in tensors for path in paths)


def check_continued_parts(tensors: Collection[str], model: Any, unfrozen: Parts, options: ModelSpec) -> None:
    """All of a continued adapter is trained, and it gets no new layers."""
    adapter, parts = options.adapter_name_or_path, vision_parts(model)
    reached = [name for name in parts if reach(tensors, [part.path for part in parts[name]])]
    if lacking := [name for name in unfrozen if name not in reached]:
        raise UserError(f"freeze_{lacking[0]} is false, but {adapter} has no layer there, and is continued as it is.")
    if not (options.do_train and (frozen := [name for name in reached if name not in unfrozen])):
        return
    fact = f"{adapter} has weights in the {' and the '.join(frozen)}, and all of an adapter is trained"
    merge = "merge it with `shardtune export` and train a new one"
    if options.trains_on_images:
        raise UserError(f"{fact}. Give {' '.join(f'--freeze_{name} false' for name in frozen)}, or {merge}.")
    warn(f"{fact}. Text gives them no gradient, but weight_decay shrinks them. To keep them as they are, {merge}.")


def label_parameters(model: Any, unfrozen: Parts, options: VisionOptions) -> None:
    """For the optimizer's groups. It also checks that a frozen language model is frozen."""
    for name, parts in unfrozen.items():
        for weight in (weight for part in parts for weight in model.get_submodule(part.path).parameters()):
            if weight.requires_grad:
                vars(weight)[PART] = name
    others = [name for name, weight in model.named_parameters() if weight.requires_grad and PART not in vars(weight)]
    if options.freeze_language_model and others:
        raise UserError(f"freeze_language_model cannot be honoured, since this run trains {some_of(others, 2)}.")


class Vision:
    """Of a model that gets images. Its `modules` are the tower and the projector.

    One that is frozen is set aside: it is whole on each rank, and ZeRO never sees it. A rank then need not wait for
    the others' images.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.processor, self._model = processor, model
        self.paths = [side.path for side in vision_sides(model)]
        vars(model)[_RECORD] = self

    @property
    def modules(self) -> list[nn.Module]:
        """PEFT puts a wrapper in the place of one that it trains whole."""
        return [*map(self._model.get_submodule, self.paths)]

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for module in self.modules for weight in module.parameters())

    @property
    def set_aside(self) -> list[nn.Module]:
        inside = {*self._model.modules()}
        return [module for module in self.modules if module not in inside]

    @property
    def is_set_aside(self) -> bool:
        return len(self.set_aside) == len(self.modules)

    def place(self, device: torch.device) -> None:
        """What moves the model, or puts it in training mode, passes these by."""
        for module in self.set_aside:
            module.eval()._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def vision_of(model: nn.Module) -> Vision | None:
    found: Vision | None = vars(model).get(_RECORD)
    return found
