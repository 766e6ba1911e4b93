"""Telling a task's head from the pretrained backbone, for `finetune_lr_multiplier`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from shardtune.console import say, warn
from shardtune.errors import some_of

_USUAL_NAMES = ("classifier", "pre_classifier", "score", "classification_head", "qa_outputs", "head", "fc")
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model)\.)*")


def task_head(model: object, names: Mapping[nn.Parameter, Sequence[str]], multiplier: float) -> set[nn.Parameter]:
    """Those of the named parameters that are the head's. Says which modules get which rate."""
    tops = {parameter: _WRAPPERS.sub("", aliases[0]).partition(".")[0] for parameter, aliases in names.items()}
    backbones = _backbones(model) if isinstance(model, nn.Module) else None
    if backbones is None:
        head = {parameter for parameter, top in tops.items() if top in _USUAL_NAMES}
    else:
        head = names.keys() - {parameter for backbone in backbones for parameter in backbone.parameters()}
    if not head:
        warn("The model has no task head, so finetune_lr_multiplier has no effect: there is one learning rate.")
        return head

    def modules(parameters: Iterable[nn.Parameter]) -> str:
        return some_of(dict.fromkeys(tops[parameter] for parameter in parameters)) or "nothing"

    rest = modules(parameter for parameter in names if parameter not in head)
    say(
        f"The task head ({modules(parameter for parameter in names if parameter in head)}) trains at the learning "
        f"rate, and the rest ({rest}) at {multiplier:g} times that."
    )
    return head


def _backbones(module: Any) -> list[nn.Module] | None:
    """What is pretrained of the Transformers models inside, or None if there is none. A language model's head is."""
    if hasattr(type(module), "base_model_prefix"):
        return [module if module.get_output_embeddings() is not None else module.base_model]
    found = [backbone for child in module.children() for backbone in _backbones(child) or ()]
    return found or None
