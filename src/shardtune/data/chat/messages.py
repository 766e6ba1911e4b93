"""A conversation as every layout is read into: OpenAI's messages, with text as their content."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardtune.data.images.sources import ImageSource
from shardtune.data.row_format import Reading

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning", "thinking")  # as files and templates spell it
DOCUMENT = "text"  # the role of the only message of a row that is trained whole, with no template
# A message's keys that no template sees: 0 if it is context only, and the `Hole`s in one that is trained in part.
WEIGHT, HOLES = "weight", "holes"
# In the text of a conversation with images, the n-th of these private characters stands for its image number n.
_FIRST_MARK, MOST_IMAGES = 0x10F000, 1024
IMAGE_MARK = re.compile(f"[{chr(_FIRST_MARK)}-{chr(_FIRST_MARK + MOST_IMAGES - 1)}]")


def image_mark(number: int) -> str:
    return chr(_FIRST_MARK + number)


def image_number(mark: str) -> int:
    return ord(mark) - _FIRST_MARK


class Hole(NamedTuple):
    """Characters that are not trained."""

    key: str  # the message's content or its reasoning
    start: int
    end: int


@dataclass(frozen=True)
class Conversation(Reading):
    """Messages that end with the assistant's, or one document."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    settings: Mapping[str, Any] = field(default_factory=dict)  # variables of the template, such as enable_thinking
    images: Sequence[ImageSource] = ()  # by the numbers of their marks

    def image_sources(self) -> list[ImageSource]:
        """In the order in which the messages show them."""
        marks = (IMAGE_MARK.findall(message["content"]) for message in self.messages if self.images)
        return [self.images[image_number(mark)] for own in marks for mark in own]

    def texts(self) -> Iterator[str]:
        for message in (*self.messages, *self.tools):
            yield from (value if isinstance(value, str) else repr(value) for value in message.values())

    @property
    def why_dropped(self) -> str | None:
        return None if self.messages[-1]["content"].strip() or "tool_calls" in self.messages[-1] else "empty answer"


def last_round(messages: Sequence[Message]) -> Sequence[Message]:
    """From the user's last message on."""
    return messages[max((number for number, message in enumerate(messages) if message["role"] == "user"), default=0) :]


def trained_turns(conversation: Conversation, last_turn_only: bool) -> list[int]:
    turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    return [turn for turn in turns[-1 if last_turn_only else 0 :] if conversation.messages[turn].get(WEIGHT, 1)]


def answered_calls(messages: Sequence[Message]) -> dict[int, tuple[int, int]]:
    """For each tool's result, by its number: that of the message with its call, and the call's place in there.

    They are matched by id, or else by name, or else in their order.
    """
    found: dict[int, tuple[int, int]] = {}
    caller, waiting = 0, dict[int, Any]()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            caller, waiting = number, dict(enumerate(message["tool_calls"]))
        elif message["role"] == "tool" and waiting:
            by_id = (place for place, call in waiting.items() if call.get("id", 0) == message.get("tool_call_id"))
            by_name = (place for place, call in waiting.items() if call["function"]["name"] == message.get("name"))
            del waiting[place := next(by_id, next(by_name, min(waiting)))]
            found[number] = caller, place
    return found
