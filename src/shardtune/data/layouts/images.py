"""A record's images: in a field of their own with `<image>` marks in the text, or as parts of its messages."""

import re
from typing import Any

from shardtune.data.chat.messages import IMAGE_MARK, MOST_IMAGES, Message, image_mark, image_number
from shardtune.data.images.sources import IMAGE_TAG
from shardtune.data.layouts.fields import Fields, decoded
from shardtune.data.records import BadRow
from shardtune.errors import counted

UNMATCHED = f"have {IMAGE_TAG} in their text and no image"
_IMAGE_TYPES = ("image", "image_url", "input_image")
# Where the providers put an image, from the outside in. `datasets` has both bytes and a path, and the bytes count.
_HOLDERS = ("image", "image_url", "source", "inlinedata", "inline_data", "filedata", "file_data", "value")
_ENCODED, _NAMED = ("bytes", "data", "base64"), ("url", "path", "fileuri", "file_uri")
_ABOUT = ("type", "format", "media_type", "mimetype", "mime_type", "detail")
_BASE64 = re.compile("(/9j/|iVBORw0K|R0lGOD|UklGR)[A-Za-z0-9+/=\\s]+")  # as JPEG, PNG, GIF and WebP begin
_TAG_OR_MARK = re.compile(f"{IMAGE_TAG}|{IMAGE_MARK.pattern}")


def _given(value: Any, outer: Fields, name: str) -> str | bytes | None:
    """A path, an address or a file's content, from however many objects it is wrapped in."""
    if isinstance(value, dict):
        return _inside(outer.open(value, name))
    if value is None or isinstance(value, str | bytes):
        text = value.strip() if isinstance(value, str) else ""
        return (
            f"data:;base64,{text}" if _BASE64.fullmatch(text) else text if isinstance(value, str) else value
        ) or None
    raise BadRow(f"field {f'{outer.path}.{name}'.lstrip('.')!r} should be an image's path, address or content")


def _inside(fields: Fields) -> str | bytes | None:
    content, named, _ = fields.take(*_ENCODED), fields.take(*_NAMED), [*map(fields.take, _ABOUT)]
    if content and isinstance(content, str) and not content.startswith("data:"):
        content = f"data:;base64,{content}"
    holder = next((key for key in _HOLDERS if fields.get(key)), "")
    return _given(content or named or fields.take(holder), fields, holder)


def is_an_image(part: Fields) -> bool:
    if part.get("type") is not None:
        return part["type"] in _IMAGE_TYPES
    kinds = (str(one.get("mimeType", one.get("mime_type"))) for one in part.values() if isinstance(one, dict))
    return bool(part.get("image")) or any(kind.startswith("image/") for kind in kinds)


def take_image(part: Fields) -> str:
    """The mark that stands for it in the message's text. A part that names no image is one of the record's."""
    index = part.take("index")
    if (given := _inside(part)) is None and any(part.values()):
        raise BadRow(f"field {part.path!r} is an image, and has no path, address or content")
    return _mark(given or (index if isinstance(index, int) else None), part.images)


def _mark(given: str | bytes | int | None, known: list[Any]) -> str:
    if given not in known:
        if len(known) == MOST_IMAGES:
            raise BadRow(f"it has more than {MOST_IMAGES:,} images")
        known.append(given)
    return image_mark(known.index(given))


def listed_images(value: Any, field: str, row: Fields) -> list[str | bytes]:
    """Of a field with one or several. A table's cell spells the list."""
    if isinstance(value, str) and re.fullmatch(r"""\s*(\[\s*(["'{].*)?]|\{["'].*})\s*""", value, re.DOTALL):
        value = decoded(value, field)
    items = value if isinstance(value, list) else [value] * bool(value)
    found = [_given(item, row, f"{field}[{index}]") for index, item in enumerate(items)]
    if None in found:
        raise BadRow(f"field {field!r} has an image with no path, address or content")
    return [*filter(None, found)]


def place_images(messages: list[Message], listed: list[str | bytes], needs_marks: bool, row: Fields) -> None:
    """Leave a mark in the text for each image. Unless it `needs_marks`, unmarked ones open the first question."""
    shown = [message for message in messages if message["role"] != "assistant"]
    if not (listed or row.images):
        row.remarks += [UNMATCHED] * any(IMAGE_TAG in message["content"] for message in shown)
        return
    if any(IMAGE_MARK.search(message["content"]) for message in messages if message["role"] == "assistant"):
        raise BadRow("an answer holds an image, and only text can be trained")

    def stands_for(mark: str) -> Any:
        """The image that a part names, or its number in the list, or None for the next of those."""
        if mark != IMAGE_TAG and image_number(mark) >= len(row.images):
            raise BadRow(f"its text holds the private character {mark!a}, which cannot stand beside images")
        return None if mark == IMAGE_TAG else row.images[image_number(mark)]

    places = [stands_for(mark) for message in shown for mark in _TAG_OR_MARK.findall(message["content"])]
    if places == listed:  # the field repeats what the parts name
        return
    if not (places or needs_marks) and (first := next((one for one in shown if one["role"] == "user"), None)):
        first["content"], places = IMAGE_TAG * len(listed) + first["content"], [None] * len(listed)
    numbers = [
        n if one is None else one for n, one in enumerate(one for one in places if not isinstance(one, str | bytes))
    ]
    if sorted(numbers) != [*range(len(listed))]:
        how = "" if places else ". To put them before the first question, name their field with --columns image=FIELD"
        raise BadRow(
            f"it lists {counted(len(listed), 'image')}, and has {counted(len(numbers), 'place')} for one in its "
            f"messages. Each needs its own {IMAGE_TAG} mark, or an image part that names none{how}"
        )
    marks = iter([_mark(listed[number], row.images) for number in numbers])

    def placed(found: re.Match[str]) -> str:
        return found[0] if isinstance(stands_for(found[0]), str | bytes) else next(marks)

    for message in shown:
        message["content"] = _TAG_OR_MARK.sub(placed, message["content"])
