"""Images in what the tools print, and in predictions."""

from collections.abc import Callable, Sequence
from typing import Any

from shardtune.packing.images import Image, image_spans
from shardtune.packing.prefixes import Ids


def described(image: Image) -> str:
    return f"[image {image.name}: {image.width} x {image.height} pixels, {image.features:,} tokens]"


def decoded(tokenizer: Any, ids: Ids, images: Sequence[Image], name: Callable[[Image], str], **settings: Any) -> str:
    """With a name in place of each whole image's many tokens."""
    text, done = "", 0
    for image, (start, end) in zip(images, image_spans(ids, images), strict=True):
        if end <= len(ids):
            text, done = text + tokenizer.decode(ids[done:start].tolist(), **settings) + name(image), end
    return str(text + tokenizer.decode(ids[done:].tolist(), **settings))
