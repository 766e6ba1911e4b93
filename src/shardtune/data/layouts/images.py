"""A record's images: in a field of their own with `<image>` marks in the text, or as parts of its messages."""

import re
from typing import Any

from shardtune.data.chat.messages import IMAGE_MARK, MOST_IMAGES, Message, image_mark, image_number
from shardtune.data.layouts.fields import Fields, decoded
from shardtune.data.records import BadRow
from shardtune.errors import counted

TAG = "<image>"
UNMATCHED = f"have {TAG} in their text and no image"
_IMAGE_TYPES = ("image", "image_url", "input_image")
# Where the providers put an image, from the outside in. `datasets` has both bytes and a path, and the bytes count.
_HOLDERS = ("image", "image_url", "source", "inlinedata", "inline_data", "filedata", "file_data", "value")
_ENCODED, _NAMED = ("bytes", "data", "base64"), ("url", "path", "fileuri", "file_uri")
_ABOUT = ("type", "format", "media_type", "mimetype", "mime_type", "detail")
_TAG_OR_MARK = re.compile(f"{TAG}|{IMAGE_MARK.pattern}")


def _given(value: Any, outer: Fields, name: str) -> str | bytes | None:
    """A path, an address or a file's content, from however many objects it is wrapped in."""
    if isinstance(value, dict):
        return _inside(outer.open(value, name))
    if value is None or isinstance(value, str | bytes):
        return (value.strip() if isinstance(value, str) else value) or None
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
    """The mark that stands for it in the message's text. A part that names no image is the next of the record's."""
    if (given := _inside(part)) is None and any(part.values()):
        raise BadRow(f"field {part.path!r} is an image, and has no path, address or content")
    return _mark(given, part.images)


def _mark(given: str | bytes | None, known: list[str | bytes | None]) -> str:
    if given not in known:
        if len(known) == MOST_IMAGES:
            raise BadRow(f"it has more than {MOST_IMAGES:,} images")
        known.append(given)
    return image_mark(known.index(given))


def listed_images(value: Any, field: str, row: Fields) -> list[str | bytes]:
    """Of a field with one or several. A table's cell spells the list."""
    if isinstance(value, str) and re.fullmatch(r"""\s*\[\s*(["'{].*)?]\s*""", value, re.DOTALL):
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
        row.remarks += [UNMATCHED] * any(TAG in message["content"] for message in shown)
        return
    if any(IMAGE_MARK.search(message["content"]) for message in messages if message["role"] == "assistant"):
        raise BadRow("an answer holds an image, and only text can be trained")

    def is_open(mark: str) -> bool:
        if mark != TAG and image_number(mark) >= len(row.images):
            raise BadRow(f"its text holds the private character {mark!a}, which cannot stand beside images")
        return bool(listed) if mark == TAG else row.images[image_number(mark)] is None

    count = sum(is_open(mark) for message in shown for mark in _TAG_OR_MARK.findall(message["content"]))
    if not (count or needs_marks) and (first := next((one for one in shown if one["role"] == "user"), None)):
        first["content"], count = TAG * len(listed) + first["content"], len(listed)
    if count != len(listed):
        how = "" if count else " To put them before the first question, name their field with --columns image=FIELD"
        raise BadRow(
            f"it has {counted(len(listed), 'image')}, and {counted(count, 'place')} for one in its messages. Each "
            f"needs an {TAG} mark or an image part{'.' * bool(how)}{how}"
        )
    marks = iter([_mark(given, row.images) for given in listed])
    for message in shown:
        message["content"] = _TAG_OR_MARK.sub(lambda at: next(marks) if is_open(at[0]) else at[0], message["content"])
