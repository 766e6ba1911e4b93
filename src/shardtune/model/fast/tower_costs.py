"""What an image costs in the vision tower, in time and memory, from the tower's shape alone."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shardtune.model.vision import Vision
from shardtune.packing.images import Image
from shardtune.shapes import count_elements

# Of a patch in a layer, in widths of the tower: what the backward pass needs, and what is alive at once without one.
_KEPT, _PASSING = 24, 14


@dataclass(frozen=True)
class TowerCosts:
    patch_values: int
    work_per_patch: float  # in the unit of `TokenCosts`, whose layers have a backward pass
    held_per_patch: float  # elements of the model's dtype, until the backward pass
    passing_per_patch: float

    @classmethod
    def of(cls, model: Any, vision: Vision, checkpoints: bool | None = None) -> Self:
        def size(*names: str, default: int = 1) -> int:
            return int(np.max(next(filter(None, (getattr(config, name, None) for name in names)), default)))

        config = model.config.vision_config
        checkpoints = model.is_activation_checkpointing if checkpoints is None else checkpoints
        width, depth = size("embed_dim", "hidden_size"), size("depth", "num_hidden_layers")
        has_backward = any(weight.requires_grad for weight in model.get_encoder("image").parameters())
        weights = count_elements(weight for module in vision.modules for weight in module.parameters())
        held = width * (depth + _KEPT if checkpoints else depth * _KEPT) if has_backward else width * vision.is_trained
        values = 3 * size("patch_size", default=16) ** 2 * size("temporal_patch_size")
        return cls(values, weights * (1 if has_backward else 0.5), held, _PASSING * width)

    def patches(self, image: Image) -> float:
        return image.values / self.patch_values

    def work(self, image: Image) -> float:
        return self.work_per_patch * self.patches(image)
