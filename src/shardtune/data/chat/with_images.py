"""Images in a chat template: messages as lists of parts, and the processor's tokens in place of each image."""

from collections.abc import Sequence
from typing import Any

from shardtune.data.chat.holes import Trained
from shardtune.data.chat.messages import IMAGE_MARK
from shardtune.data.images.reader import ImageReader
from shardtune.data.records import BadRow
from shardtune.packing.images import Image

NO_PLACE = "the chat template ({}) has no place for {}. Give a --template that has, such as the instruct model's"


def as_parts(text: str, has_images: bool, is_needed: bool) -> str | list[dict[str, Any]]:
    """A message without an image stays text, unless the template renders only parts."""
    first, *later = IMAGE_MARK.split(text) if has_images else [text]
    if not later:
        return [{"type": "text", "text": text}] if is_needed else text
    parts = [{"type": "text", "text": first}]
    for piece in later:
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return [part for part in parts if part.get("text") != ""]


def expanded(
    text: str, trained: Trained, images: Sequence[Image], reader: ImageReader, template: str
) -> tuple[str, Trained]:
    """From a rendering, which has one token for each image."""
    token, placeholder = reader.processor.token, reader.processor.placeholder_token
    first, *later = text.split(token)
    if len(later) > len(images) or (placeholder != token and placeholder in text):
        odd = token if len(later) > len(images) else placeholder
        raise BadRow(f"its text holds {odd}, which the model reads as a part of one more image")
    if len(later) < len(images):
        raise BadRow(NO_PLACE.format(template, "each of its images"))
    ends, pieces, growth = list[int](), [first], []
    for image, piece in zip(images, later, strict=True):
        ends.append(text.index(token, ends[-1] if ends else 0) + len(token))
        pieces += [reader.text_of(image), piece]
        growth.append(len(pieces[-2]) - len(token))

    def moved(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(at(start), at(end)) for start, end in spans]

    def at(place: int) -> int:
        return place + sum(more for end, more in zip(ends, growth, strict=True) if end <= place)

    return "".join(pieces), Trained(moved(trained.spans), moved(trained.holes))
