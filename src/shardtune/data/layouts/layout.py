"""Which of a record's fields plays which role."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardtune.data.layouts.fields import Fields
from shardtune.data.records import BadRow
from shardtune.errors import some_of

CALL = "function_call"  # the role of a message whose content is tool calls
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
# The fields that each role is looked for in, where `columns` does not name one.
FIELDS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "query", "question"),
    "query": ("input", "context"),
    "response": ("output", "completion", "response", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "text": ("text",),
    "images": ("images",),
    "image": ("image", "image_url"),  # which needs no mark in the text
}
# Those of ms-swift, Axolotl and Google that are also ordinary words. They count only without messages or a text.
RARER_FIELDS = {
    "prompt": ("problem", "message_1", "text_input", "input_text"),
    "query": ("article",),
    "response": (
        *("solution", "target", "targets", "answer_key", "answers", "explanation"),
        *("summary", "generation", "revision", "message_2", "output_text"),
    ),
}
_OPTIONAL_ROLES = ("query", "system", "history", "tools", "images", "image")


@dataclass(frozen=True)
class Layout:
    """What the options and the registry say of a source's rows."""

    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None
    candidates: Mapping[str, tuple[str, ...]] = field(default_factory=FIELDS.copy)
    image_folders: tuple[str, ...] = ()  # that the paths of images are relative to

    @property
    def field_names(self) -> set[str]:
        rarer = RARER_FIELDS.values() if "response" in self.candidates else ()
        return {name.lower() for names in (*self.candidates.values(), *rarer, self.columns.values()) for name in names}

    @cached_property
    def roles(self) -> dict[str, str]:
        """A message's role, by its spelling in the data."""
        meant = {"user": "user", "assistant": "assistant", "system": "system", "observation": "tool", "function": CALL}
        return _ROLES | {self.tags[tag].lower(): role for tag, role in meant.items() if tag in self.tags}


def row_fields(record: Any, layout: Layout, takes_images: bool = False) -> Fields:
    """The record's fields, if it has those that `columns` requires."""
    if isinstance(record, BadRow):
        raise record
    (fields := Fields(record)).refuse_media(takes_images)
    for role, name in layout.columns.items():
        if role not in _OPTIONAL_ROLES and name.lower() not in fields:
            raise BadRow(f"there is no field {name!r}, which `columns` names. The row has {some_of(record)}")
    return fields


def field_names(
    fields: dict[str, Any], columns: Mapping[str, str], usual: Mapping[str, tuple[str, ...]]
) -> dict[str, str]:
    """The field that plays each role. Of several candidates, one that has a value wins."""
    names = {role: name.lower() for role, name in columns.items()}
    for role, candidates in usual.items():
        present = [name for name in candidates if name in fields and name not in names.values()]
        if present and role not in names:
            names[role] = next((name for name in present if fields[name] not in (None, "")), present[0])
    return {role: name for role, name in names.items() if name in fields and name}
