"""The state that a user's own optimizer keeps in its groups, and that of their scheduler."""

from collections.abc import Sequence
from typing import Any

from shardtune.engine.callback import Callback


class OwnOptimizer(Callback):
    """Make it before ZeRO wraps the optimizer, which removes empty groups and adds keys to the others."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self._groups = [(group, sorted(group.keys() - {"params"})) for group in optimizer.param_groups]
        self._scheduler, scheduled = scheduler, f" with {type(scheduler).__name__}" if scheduler else ""
        # What must be as it was, for the state to fit.
        self.description = f"{type(optimizer).__name__} of {len(self._groups)} groups{scheduled}"

    def state_dict(self) -> dict[str, Any]:
        groups = [{key: group[key] for key in keys} for group, keys in self._groups]
        return {"groups": groups, "scheduler": self._scheduler and self._scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(state["scheduler"])
        for (group, _), values in zip(self._groups, state["groups"], strict=True):
            group.update(values)


def describe_own_optimizer(callbacks: Sequence[Callback]) -> str | None:
    """None if the optimizer was built from the options."""
    return next((callback.description for callback in callbacks if isinstance(callback, OwnOptimizer)), None)
