"""The precisions that options name."""

from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def record_dtype(config: Any, dtype: torch.dtype) -> None:
    """In a model's config, and in those of its parts."""
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`to`, which is an operation even when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
