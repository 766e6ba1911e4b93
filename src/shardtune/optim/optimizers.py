"""The optimizer over a set of groups."""

from collections.abc import Sequence

import torch
from torch import nn

from shardtune.errors import UserError
from shardtune.optim.groups import Group
from shardtune.options.training import OptimizerOptions


def complete_groups(model: nn.Module, groups: Sequence[Group], options: OptimizerOptions) -> list[Group]:
    """Copies of the groups, each with a name, a rate and a decay. They must hold each trainable parameter once."""
    complete = [
        {
            "name": f"group_{index}",
            "lr": options.learning_rate * group.get("multiplier", 1.0),
            "weight_decay": options.weight_decay,
            **group,
            "params": list(group["params"]),
        }
        for index, group in enumerate(groups)
    ]
    held = sorted(id(parameter) for group in complete for parameter in group["params"])
    if held != sorted(id(parameter) for parameter in model.parameters() if parameter.requires_grad):
        raise UserError("The groups must hold every trainable parameter of the model exactly once, and nothing else.")
    if len({group["name"] for group in complete}) < len(complete):
        raise UserError("Two parameter groups have the same name.")
    return [group for group in complete if group["params"]]


def build_optimizer(groups: Sequence[Group], name: str) -> torch.optim.Optimizer:
    copies = [{**group, "params": list(group["params"])} for group in groups]  # ZeRO rewrites the optimizer's own
    if name == "sgd":
        return torch.optim.SGD(copies)
    if name == "adamw_8bit":
        import bitsandbytes

        optimizer: torch.optim.Optimizer = bitsandbytes.optim.AdamW8bit(copies)
        return optimizer
    return torch.optim.AdamW(copies, fused=True)
