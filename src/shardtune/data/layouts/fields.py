"""Taking values out of a record's objects, so that whatever is left in them can be reported."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from shardtune.data.records import DECODER, TOO_DEEP, BadRow, TypedNumber, is_too_deep

EMPTY: tuple[Any, ...] = (None, "", [], {})
IMAGE_FIELDS = ("images", "image", "image_url")
_NO_MEDIA = {
    **dict.fromkeys(("video", "videos"), "video cannot be trained, only text and images"),
    **dict.fromkeys(("audio", "audios"), "audio cannot be trained, only text and images"),
    "rejected_images": "the two answers of a pair must have the same images",
}
_NO_IMAGES = dict.fromkeys(
    IMAGE_FIELDS, "images can be trained only as a conversation's field or as parts of its messages"
)
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*["']\{""")


class Fields(dict[str, Any]):
    """A JSON object, by its keys in lower case. A record's own has no `path`, and gathers what is found inside it."""

    __slots__ = ("_opened", "aliases", "images", "path", "remarks")

    def __init__(self, value: Any, path: str = "", outer: "Fields | None" = None) -> None:
        what = f"field {path!r}" if path else "a row"
        if not isinstance(value, dict):
            raise BadRow(f"{what} should be a JSON object")
        given = {str(key).strip().lower(): item for key, item in value.items() if item is not None}
        if len(given) < len(value):  # a table has a null for each spelling that only other rows use
            if len(given) < sum(item is not None for item in value.values()):
                raise BadRow(f"{what} has two fields whose names differ only in case")
            given = {str(key).strip().lower(): None for key in value} | given
        super().__init__(given)
        self.path = path
        self._opened: list[Fields] = [] if outer is None else outer._opened
        self.remarks: list[str] = [] if outer is None else outer.remarks  # each to follow a count of rows
        self.images: list[Any] = [] if outer is None else outer.images  # by the numbers of their marks
        self.aliases: dict[str, str] = {}  # of a record: the field that a converter has found for a role

    def open(self, value: Any, name: str) -> "Fields":
        """An object inside this one, which may be JSON in a string."""
        path = f"{self.path}.{name}".lstrip(".")
        self._opened.append(inner := Fields(decoded(value, path), path, self))
        return inner

    def open_each(self, value: Any, name: str) -> list["Fields"]:
        """The objects of a list inside this one. A single object stands for a list of one."""
        items = decoded(value, f"{self.path}.{name}".lstrip(".")) or []
        if not isinstance(items, list):
            return [self.open(items, name)]
        return [self.open(item, f"{name}[{index}]") for index, item in enumerate(items)]

    def take(self, *keys: str) -> Any:
        """Remove the first of these that has a value, and return that."""
        for key in keys:
            if self.get(key) is not None:
                return self.pop(key)
        return None

    def refuse_media(self, takes_images: bool = False) -> None:
        if self.get("rejected_images") == self.get("images"):
            self.take("rejected_images")
        for name, why in (_NO_MEDIA if takes_images else _NO_MEDIA | _NO_IMAGES).items():
            if self.get(name):
                raise BadRow(f"field {f'{self.path}.{name}'.lstrip('.')!r}: {why}")

    def left_inside(self) -> Iterator[str]:
        """The keys that were not taken from the opened objects, each as a path such as `messages[].id`."""
        left = ((inner.path, key) for inner in self._opened for key, value in inner.items() if value not in EMPTY)
        yield from dict.fromkeys(f"{re.sub(r'[0-9]+]', ']', path)}.{key}" for path, key in left)


def decoded(value: Any, field: str) -> Any:
    """The value itself, or what it spells if it is a string: JSON, or Python's notation, which pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        found = DECODER.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = DECODER.decode(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadRow(f"field {field!r} holds text that should be JSON") from None
    if isinstance(found, dict | list) and is_too_deep(found):
        raise BadRow(f"field {field!r} is {TOO_DEEP}")
    return found


def objects_in(value: Any) -> list[dict[str, Any]]:
    """For a field that may as well be text: its objects, if it is or spells one, or a list of them. Otherwise none."""
    if isinstance(value, str) and not _STRUCTURE.match(value):
        return []
    try:
        found = decoded(value, "")
        items = [decoded(item, "") for item in (found if isinstance(found, list) else [found])]
    except BadRow:
        return []
    return items if all(isinstance(item, dict) for item in items) else []


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise BadRow(f"field {field!r} holds bytes, where text is expected. For images, give --columns image={field}")
    if isinstance(value, dict | list):
        raise BadRow(f"field {field!r} should be text, not a JSON {'object' if isinstance(value, dict) else 'list'}")
    if isinstance(value, TypedNumber):
        return value.text
    return "" if value is None else json.dumps(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
