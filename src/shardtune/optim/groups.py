"""Parameter groups by weight decay and learning rate multiplier. Build them before anything wraps the optimizer."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text
from torch import Tensor, nn

from shardtune.console import number_table
from shardtune.errors import UserError, some_of
from shardtune.optim.task_head import task_head
from shardtune.options.training import name_pattern
from shardtune.shapes import PART, count_elements, whole_shape

Group = dict[str, Any]

# Most model families define their own class (LlamaRMSNorm, T5LayerNorm, MambaRMSNormGated) on plain nn.Module.
_NORM_CLASS = re.compile(r"Norm(alization)?(?![a-z])")
_NO_DECAY = re.compile(r"lora_magnitude_vector|(^|[._])bias(_[^.]*)?$")
_LORA_B = re.compile(r"(^|\.)lora_(embedding_)?B(\.|$)")


def parameter_groups(
    model: nn.Module | Iterable[tuple[str, nn.Parameter]],
    learning_rate: float | None = None,
    weight_decay: float = 0.01,
    *,
    lorap_lr_ratio: float | None = None,
    finetune_lr_multiplier: float = 1.0,
    lr_multipliers: Mapping[str, float] | None = None,
    part_multipliers: Mapping[str, float] | None = None,
) -> list[Group]:
    """Groups for a torch optimizer, with every trainable parameter in exactly one, and none empty.

    Biases, normalisation weights and DoRA magnitudes get no decay. `lorap_lr_ratio` multiplies the rate of LoRA's B
    matrices, `finetune_lr_multiplier` that of everything but the task head, and each pattern of `lr_multipliers` that
    of the parameters whose name it matches. `part_multipliers` are for the `vision_tower` and the
    `multi_modal_projector` of a run that trains them. Several multiply.

    `model` may also be its named parameters. All those of one dimension then get no decay, and the head is known by
    its usual names.

    A group has `name`, `params`, `weight_decay` and `multiplier`, and `lr` when `learning_rate` is given. Without a
    rate, `Trainer` applies the multiplier to its own.
    """
    names, exempt = _of_module(model) if isinstance(model, nn.Module) else _of_names(model)
    if not names:
        raise UserError("The model has no trainable parameter.")

    def matching(pattern: re.Pattern[str], what: str) -> set[nn.Parameter]:
        if not (found := {parameter for parameter, aliases in names.items() if any(map(pattern.search, aliases))}):
            known = some_of((aliases[0] for aliases in names.values()), 4, "\n  ")
            raise UserError(f"{what} matches no trainable parameter. Their names:\n  {known}")
        return found

    rules: list[tuple[str, set[nn.Parameter], float]] = []
    if finetune_lr_multiplier != 1 and (head := task_head(model, names, finetune_lr_multiplier)):
        rules += [("head", head, 1.0), ("backbone", names.keys() - head, finetune_lr_multiplier)]
    for part, factor in (part_multipliers or {}).items():
        if not (own := {parameter for parameter in names if vars(parameter).get(PART) == part}):
            raise UserError(f"part_multipliers: no parameter of a {part} is trained.")
        rules.append((part, own, factor))
    if lorap_lr_ratio is not None:
        rules.append(("lora_B", matching(_LORA_B, "lorap_lr_ratio"), lorap_lr_ratio))
    for text, factor in (lr_multipliers or {}).items():
        rules.append((text, matching(name_pattern(text), f"The lr_multipliers pattern {text!r}"), factor))

    members: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = {}
    for parameter in names:
        matched = tuple(index for index, (_, chosen, _) in enumerate(rules) if parameter in chosen)
        members.setdefault((matched, parameter in exempt), []).append(parameter)

    groups: list[Group] = []
    for matched, no_decay in sorted(members):
        labels = [rules[index][0] for index in matched]
        name = "/".join([*labels, "no_decay" if no_decay else "decay"])
        multiplier = float(math.prod(rules[index][2] for index in matched))
        groups.append(
            {
                "name": name if all(name != group["name"] for group in groups) else f"{name}#{len(groups)}",
                "params": members[matched, no_decay],
                "weight_decay": 0.0 if no_decay else weight_decay,
                "multiplier": multiplier,
                **({} if learning_rate is None else {"lr": learning_rate * multiplier}),
            }
        )
    return groups


def _of_module(model: nn.Module) -> tuple[dict[nn.Parameter, list[str]], set[nn.Parameter]]:
    """Each trainable parameter with all its names (a tied one has several), and those that take no decay."""
    names: dict[nn.Parameter, list[str]] = {}
    exempt: set[nn.Parameter] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.requires_grad:
                names.setdefault(parameter, []).append(f"{prefix}.{leaf}" if prefix else leaf)
                if "bias" in leaf.split("_") or "lora_magnitude_vector" in prefix or _is_norm(module):
                    exempt.add(parameter)
    return names, exempt


def _of_names(named: Iterable[tuple[str, nn.Parameter]]) -> tuple[dict[nn.Parameter, list[str]], set[nn.Parameter]]:
    names: dict[nn.Parameter, list[str]] = {}
    for entry in named.items() if isinstance(named, Mapping) else named:
        if isinstance(entry, Tensor):
            raise UserError("The groups need the parameters' names. Give the model, or its named_parameters().")
        if entry[1].requires_grad:
            names.setdefault(entry[1], []).append(entry[0])
    flat = {parameter for parameter in names if len(whole_shape(parameter)) < 2}
    return names, flat | {parameter for parameter, aliases in names.items() if _NO_DECAY.search(aliases[0])}


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__)


def groups_table(groups: Sequence[Group]) -> Table:
    table = number_table("name", "tensors", "parameters", "learning rate", "weight decay")
    for group in groups:
        sizes = f"{len(group['params']):,}", f"{count_elements(group['params']):,}"
        table.add_row(Text(group["name"]), *sizes, f"{group['lr']:g}", f"{group['weight_decay']:g}")
    return table
