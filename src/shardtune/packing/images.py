"""Where a row's images stand among its tokens, and how rows with different images are told apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardtune.packing.prefixes import Ids

_BEYOND = 2**62


@dataclass(frozen=True, slots=True)
class Image:
    """A reference to a file, and what the model's processor makes of it. It holds no pixels."""

    path: str  # absolute, or a data URL
    name: str  # as messages call it
    digest: str  # of the file
    width: int
    height: int
    placeholder: int  # the token that each of its features takes the place of
    features: int  # how many of those it has
    lead: int  # the processor's tokens before the first of them
    tail: int  # and after the last
    values: int  # the numbers that the vision tower gets

    @property
    def key(self) -> int:
        """Negative, and so unlike any token."""
        return -1 - int(self.digest[:16], 16) // 2


Images = tuple[Image, ...]


def image_spans(ids: Ids, images: Sequence[Image]) -> list[tuple[int, int]]:
    """Where each image's tokens start and end. One that these tokens do not hold whole ends far beyond them."""
    spans, done = [], 0
    places = np.flatnonzero(ids == images[0].placeholder).tolist() if images else []
    for image in images:
        start = max(places[done] - image.lead, 0) if done < len(places) else len(ids)
        done += image.features
        spans.append((start, places[done - 1] + 1 + image.tail if done <= len(places) else _BEYOND))
    return spans


def between_images(ids: Ids, images: Sequence[Image], most: int = _BEYOND) -> tuple[int, Images]:
    """The longest start of at most so many tokens that splits no image, and the images in it."""
    length = min(most, len(ids))
    for number, (start, end) in enumerate(image_spans(ids, images)):
        if end > length:
            return min(start, length), (*images[:number],)
    return length, (*images,)


def outside_images(ids: Ids, images: Sequence[Image]) -> NDArray[np.bool_]:
    outside = np.ones(len(ids), bool)
    for start, end in image_spans(ids, images):
        outside[start:end] = False
    return outside


def token_keys(ids: Ids, images: Sequence[Image]) -> NDArray[np.int64]:
    """The tokens, with each image's key for its placeholders. Rows with equal keys have equal inputs."""
    keys = ids.astype(np.int64)
    if images:
        keys[ids == images[0].placeholder] = np.repeat([one.key for one in images], [one.features for one in images])
    return keys
