"""The size of a parameter, also under ZeRO-3, which empties it between uses."""

from collections.abc import Iterable

import torch


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    shape: torch.Size = getattr(parameter, "ds_shape", parameter.shape)
    return shape


def count_elements(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_shape(parameter).numel() for parameter in parameters)
