"""From images to the tower's features: pixels are prepared by other threads, and each image is encoded once."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.model.capabilities import overridden
from shardtune.model.fast import products
from shardtune.model.lora import dropout
from shardtune.model.transfers import to_device
from shardtune.model.vision import Vision
from shardtune.packing.images import Image, Images

_THREADS = 4
MOST_VALUES = 2**21  # of the images that the tower takes at once. Pixtral's attention grows with their square.
GRID = "image_grid_thw"


class Features(NamedTuple):
    """Of one image."""

    levels: list[Tensor]  # [placeholders, hidden size]: for the embeddings, and then for each of Qwen3's first layers
    grid: Tensor | None  # on the host


def as_tensors(arrays: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
    return {name: to_device(np.ascontiguousarray(array), device) for name, array in arrays.items()}


def _flat(value: Tensor | Sequence[Tensor]) -> Tensor:
    return value.flatten(0, -2) if isinstance(value, Tensor) else torch.cat([*map(_flat, value)])


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """A frozen layer, by the library that is fastest on this device."""
    tokens = x.reshape(-1, x.shape[-1])
    if x.requires_grad or torch.is_autocast_enabled(x.device.type) or not products.by_onednn(tokens, layer.weight):
        return nn.Linear.forward(layer, x)
    return products.linear(tokens, layer.weight, layer.bias).unflatten(0, x.shape[:-1])


class Pixels:
    """The processor's arrays for groups of images. Only those that are expected are held."""

    def __init__(self, prepare: Callable[[Images], dict[str, Any]]) -> None:
        self._prepare, self._pool = prepare, ThreadPoolExecutor(_THREADS)
        self._started: dict[tuple[int, ...], Future[dict[str, Any]]] = {}

    def expect(self, groups: Iterable[Images]) -> None:
        wanted = {(*(image.key for image in group),): group for group in groups if group}
        self._started = {
            key: self._started.get(key) or self._pool.submit(self._prepare, group) for key, group in wanted.items()
        }

    def take(self, group: Images) -> dict[str, Any]:
        started = self._started.pop((*(image.key for image in group),), None)
        return started.result() if started else self._prepare(group)


class Tower:
    """A frozen one's features are kept for as long as a later micro-batch is known to need them."""

    def __init__(self, model: Any, vision: Vision, device: torch.device) -> None:
        self._model, self._device, self._is_trained = model, device, vision.is_trained
        self._pixels, layers = (
            Pixels(vision.processor.pixels),
            (one for own in vision.set_aside for one in own.modules()),
        )
        self._products = [(one, "forward", partial(_linear, one)) for one in layers if type(one) is nn.Linear]
        self._kept: dict[int, Features] = {}
        self._needed_later: set[int] = set()

    def expect(self, batches: Sequence[Sequence[Image]]) -> None:
        """The images of the micro-batch that comes now, and of those after it."""
        self._needed_later = {image.key for batch in batches[1:] for image in batch if not self._is_trained}
        self._pixels.expect((image,) for batch in batches[:2] for image in batch if image.key not in self._kept)

    def features(self, images: Iterable[Image]) -> dict[int, Features]:
        """By each image's key."""
        new = {image.key: image for image in images if image.key not in self._kept}
        found = dict(self._kept)
        with nullcontext() if self._is_trained else torch.no_grad():
            for _, alike in groupby(sorted(new.values(), key=_shape), _shape):
                same = [*alike]
                # An adapter's dropout goes by the image, so a tower that is trained takes one at a time.
                size = 1 if self._is_trained and dropout.is_keyed() else max(MOST_VALUES // same[0].values, 1)
                for start in range(0, len(same), size):
                    found |= self._encoded(same[start : start + size])
        self._kept = {key: features for key, features in found.items() if key in self._needed_later}
        return found

    def _encoded(self, images: Sequence[Image]) -> dict[int, Features]:
        """Of images of one size. `generate` calls the tower in the same way."""
        each = [self._pixels.take((image,)) for image in images]
        arrays = {name: np.concatenate([own[name] for own in each]) if each[1:] else each[0][name] for name in each[0]}
        with overridden([*dropout.with_images(images), *self._products]):
            output = self._model.base_model.get_image_features(**as_tensors(arrays, self._device), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        by_image = zip(*(_flat(level).split([image.features for image in images]) for level in levels), strict=True)
        return {
            image.key: Features([*own], torch.from_numpy(pixels[GRID]) if GRID in pixels else None)
            for image, own, pixels in zip(images, by_image, each, strict=True)
        }


def _shape(image: Image) -> tuple[int, int]:
    return image.width, image.height
