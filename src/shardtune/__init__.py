"""LoRA and DoRA fine-tuning whose result does not depend on the cluster.

The names in `__init__.pyi` are the Python API. They load on first use, so that importing the package needs no torch.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

from shardtune import compat

_IMPORTS = [node for node in ast.parse(Path(f"{__file__}i").read_bytes()).body if isinstance(node, ast.ImportFrom)]
_HOMES = {alias.name: node.module for node in _IMPORTS for alias in node.names}
__all__ = sorted(_HOMES)

compat.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardtune' has no attribute {name!r}")
    return getattr(import_module(str(_HOMES[name])), name)


def __dir__() -> list[str]:
    return __all__
