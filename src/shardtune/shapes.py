"""Facts about a parameter, such as its size also under ZeRO-3, which empties it between uses."""

from collections.abc import Iterable

import torch

PART = "shardtune_part"  # on a trained parameter of a vision tower or a projector: which of the two it belongs to


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    shape: torch.Size = getattr(parameter, "ds_shape", parameter.shape)
    return shape


def count_elements(parameters: Iterable[torch.Tensor]) -> int:
    return sum(whole_shape(parameter).numel() for parameter in parameters)
