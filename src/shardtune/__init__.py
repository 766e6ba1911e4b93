"""LoRA and DoRA fine-tuning whose result does not depend on the cluster.

The names in `__all__` are the Python API. They load on first use, so that importing the package needs no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardtune.engine.trainer import Trainer
    from shardtune.errors import TrainingError, UserError
    from shardtune.objectives.interface import Objective
    from shardtune.optim.groups import parameter_groups
    from shardtune.options.training import TrainOptions

__all__ = ["Objective", "TrainOptions", "Trainer", "TrainingError", "UserError", "parameter_groups"]

_HOMES = {
    "Objective": "objectives.interface",
    "TrainOptions": "options.training",
    "Trainer": "engine.trainer",
    "TrainingError": "errors",
    "UserError": "errors",
    "parameter_groups": "optim.groups",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardtune' has no attribute {name!r}")
    return getattr(import_module(f"shardtune.{_HOMES[name]}"), name)
