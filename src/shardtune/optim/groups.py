"""Parameter groups by weight decay and rate multiplier. Build them before anything wraps the optimizer."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text
from torch import nn

from shardtune.errors import UserError, some_of
from shardtune.options.training import name_pattern

Group = dict[str, Any]

# Most model families define their own class (LlamaRMSNorm, T5LayerNorm, MambaRMSNormGated) on plain nn.Module.
_NORM_CLASS = re.compile(r"Norm(alization)?(?![a-z])")
_LORA_B = re.compile(r"(^|\.)lora_(embedding_)?B(\.|$)")


def parameter_groups(
    model: nn.Module,
    learning_rate: float | None = None,
    weight_decay: float = 0.01,
    *,
    lorap_lr_ratio: float | None = None,
    lr_multipliers: Mapping[str, float] | None = None,
) -> list[Group]:
    """Groups for a torch optimizer, with every trainable parameter in exactly one, and none empty.

    Biases, normalisation weights and DoRA magnitudes get no decay. `lorap_lr_ratio` multiplies the rate of LoRA's B
    matrices, and each pattern of `lr_multipliers` that of the parameters whose name it matches; several multiply.

    A group has `name`, `params`, `weight_decay` and `multiplier`, and `lr` when `learning_rate` is given. Without a
    rate, `Trainer` applies the multiplier to its own.
    """
    names, exempt = _trainable(model)
    rules = [(text, name_pattern(text), factor) for text, factor in (lr_multipliers or {}).items()]
    if lorap_lr_ratio is not None:
        rules.insert(0, ("lora_B", _LORA_B, lorap_lr_ratio))

    members: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = {}
    for parameter, aliases in names.items():
        matched = tuple(index for index, rule in enumerate(rules) if any(map(rule[1].search, aliases)))
        members.setdefault((matched, parameter in exempt), []).append(parameter)
    for index, (text, pattern, _) in enumerate(rules):
        if not any(index in matched for matched, _ in members):
            what = "lorap_lr_ratio" if pattern is _LORA_B else f"The lr_multipliers pattern {text!r}"
            known = some_of((aliases[0] for aliases in names.values()), 4, "\n  ")
            raise UserError(f"{what} matches no trainable parameter. Their names:\n  {known}")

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


def _trainable(model: nn.Module) -> tuple[dict[nn.Parameter, list[str]], set[nn.Parameter]]:
    """Each trainable parameter with all its names (a tied one has several), and those that take no decay."""
    names: dict[nn.Parameter, list[str]] = {}
    exempt: set[nn.Parameter] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter.requires_grad:
                names.setdefault(parameter, []).append(f"{prefix}.{leaf}" if prefix else leaf)
                if "bias" in leaf.split("_") or "lora_magnitude_vector" in prefix or _is_norm(module):
                    exempt.add(parameter)
    if not names:
        raise UserError("The model has no trainable parameter.")
    return names, exempt


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__)


def count_elements(parameters: Iterable[nn.Parameter]) -> int:
    # A ZeRO-3 parameter is empty between uses, and keeps its real size in ds_numel.
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)


def groups_table(groups: Sequence[Group]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("name", overflow="fold")
    for heading in ("tensors", "parameters", "rate", "decay"):
        table.add_column(heading, justify="right")
    for group in groups:
        figures = f"{len(group['params']):,}", f"{count_elements(group['params']):,}"
        table.add_row(Text(group["name"]), *figures, f"{group['lr']:g}", f"{group['weight_decay']:g}")
    return table
