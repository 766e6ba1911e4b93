"""Reading a model's files without mapping them, for a process that keeps only a part of what it reads.

Each page of a mapped file that was touched counts as the process's memory until loading ends: by then, the whole model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.modeling_utils import str_to_torch_dtype


class _Unread(Tensor):
    """It is read anew for each operation."""

    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda unread: unread.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


class UnmappedFile:
    """In place of `safe_open`. It stays open while one of its tensors may still be read."""

    def __init__(self, path: str, **_: Any) -> None:
        self._file = safe_open(path, "pt", backend="pread")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def get_tensor(self, name: str) -> Tensor:
        stored = self._file.get_slice(name)
        unread = Tensor._make_wrapper_subclass(
            _Unread, stored.get_shape(), dtype=str_to_torch_dtype[stored.get_dtype()]
        )
        unread.read = partial(self._file.get_tensor, name)
        return unread
