"""Images in a chat template: messages as lists of parts, and the processor's tokens in place of each image."""

from collections.abc import Sequence
from typing import Any

from shardtune.data.chat.holes import Trained
from shardtune.data.chat.messages import IMAGE_MARK, Conversation
from shardtune.data.images.reader import ImageReader
from shardtune.data.images.sources import IMAGE_TAG
from shardtune.data.records import BadRow
from shardtune.packing.images import Image


def as_parts(text: str, has_images: bool, is_needed: bool) -> str | list[dict[str, Any]]:
    """A message without an image stays text, unless the template renders only parts."""
    first, *later = IMAGE_MARK.split(text) if has_images else [text]
    if not later:
        return [{"type": "text", "text": text}] if is_needed else text
    parts = [{"type": "text", "text": first}]
    for piece in later:
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return [part for part in parts if part.get("text") != ""]


def stray_mark(conversation: Conversation, placeholder: str | None) -> str | None:
    """One that stands for no image, in a conversation whose images have their own marks by now."""
    if any(IMAGE_TAG in message["content"] for message in conversation.messages if message["role"] != "assistant"):
        return IMAGE_TAG
    return placeholder if placeholder and any(placeholder in text for text in conversation.texts()) else None


def expanded(text: str, trained: Trained, images: Sequence[Image], reader: ImageReader) -> tuple[str, Trained]:
    """From a rendering, which has one token for each image."""
    first, *later = text.split(token := reader.processor.token)
    if len(later) > len(images):
        raise BadRow(f"its text holds {token}, and it has no image for that")
    if len(later) < len(images):
        raise BadRow("the chat template drops one of its images, as many do outside the user's messages")
    if images[1:] and not reader.processor.takes_several:
        raise BadRow("it has several images, and this model can be trained with only one to a row")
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
