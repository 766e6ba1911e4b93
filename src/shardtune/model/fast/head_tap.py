"""Running a model's own forward pass without its output head.

The tap stands in for the head. It keeps the hidden states, and returns logits for no tokens. These record what the
model then does to its logits, such as a scale or a soft cap, so that the chunked loss can do the same to each chunk.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shardtune.model.hf_compat import Override

Step = tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]  # a function, and its arguments after the logits
_KEEP_THE_VALUES = ("contiguous", "detach", "view_as")  # ZeRO-3's hooks call the last two


class _Recorded(Tensor):
    steps: tuple[Step, ...] = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if func.__name__ == "__setitem__" or isinstance(result, Tensor):
            is_neutral = func.__name__ in _KEEP_THE_VALUES
            has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves((args[1:], kwargs)))
            if result is None or (has_tensors and not is_neutral) or not isinstance(args[0], cls):
                raise NotImplementedError(f"it applies {func.__name__} to its logits")
            result = result.as_subclass(cls)
            result.steps = (*args[0].steps, *[(func, args[1:], kwargs)] * (not is_neutral))
        return result


class HeadTap:
    def __init__(self, head: nn.Module) -> None:
        self.head = head
        self._hidden: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        """Some models ask for the dtype of the head's weight."""
        if name not in ("weight", "bias"):
            raise AttributeError(name)
        return getattr(self.head, name)

    def __call__(self, hidden: Tensor) -> Tensor:
        self._hidden.append(hidden)
        return hidden.new_empty(len(hidden), 0, 1).detach().as_subclass(_Recorded)

    def in_place_of_the_head(self, model: nn.Module) -> list[Override]:
        children = ((module, *named) for module in model.modules() for named in module.named_children())
        return [(module, name, self) for module, name, child in children if child is self.head]

    def take(self, logits: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """From the logits of the pass: its hidden states, and what it does to logits [positions, vocabulary]."""
        hidden, self._hidden, steps = self._hidden, [], logits.steps
        if len(hidden) != 1:
            raise NotImplementedError(f"it calls its head {len(hidden)} times")

        def finish(chunk: Tensor) -> Tensor:
            for function, arguments, keywords in steps:
                chunk = function(chunk[None], *arguments, **keywords).squeeze(0)
            return chunk

        return hidden[0], finish
