"""A record in any layout as a preference pair: two conversations with the same prompt."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardtune.data.chat.messages import DOCUMENT, WEIGHT, Conversation, Message
from shardtune.data.images.sources import ImageSource
from shardtune.data.layouts.conversations import Record
from shardtune.data.layouts.layout import FIELDS, Layout
from shardtune.data.records import BadRow
from shardtune.data.row_format import Reading

_SIDES = ("chosen", "rejected")
PAIR_FIELDS = {role: names for role, names in FIELDS.items() if role not in ("response", "text")}
PAIR_FIELDS |= {side: (side, f"{side}_response") for side in _SIDES}
_Split = tuple[list[Message], list[list[Message]]]  # the prompt, and the two answers without it


@dataclass(frozen=True)
class Pair(Reading):
    sides: tuple[Conversation, ...]

    def texts(self) -> Iterator[str]:
        return (text for side in self.sides for text in side.texts())

    def image_sources(self) -> list[ImageSource]:
        return [source for side in self.sides for source in side.image_sources()]

    @property
    def why_dropped(self) -> str | None:
        return self.sides[0].why_dropped or self.sides[1].why_dropped


def to_pair(given: Any, layout: Layout) -> Pair:
    record = Record(given, layout, PAIR_FIELDS)
    is_in_messages = record.value("chosen") is None and record.value("messages")
    if missing := [side for side in _SIDES[bool(is_in_messages) :] if record.value(side) is None]:
        raise BadRow(f"{record} hold no {missing[0]} answer. Name them with --columns chosen=...,rejected=...")
    (prompt, answers), read = (_from_messages(record), "messages") if is_in_messages else _from_sides(record)
    if prompt and prompt[-1]["role"] == "assistant":
        raise BadRow("its prompt should end with the message that the two answers reply to")
    if prompt:
        sides = record.conversations(*([message | {WEIGHT: 0} for message in prompt] + own for own in answers))
        if all(isinstance(record.value(side), int | float) for side in _SIDES):
            record.fields.remarks.append("have two numbers as their answers")
    elif read:
        raise BadRow(f"field {record.names.get(read)!r} holds no message")
    else:  # two whole texts, with the prompt inside
        record.refuse_images()
        if texts := [name for name in record.unread if isinstance(record.fields.get(name), str | list)]:
            raise BadRow(f"it has no known prompt. If that is {texts[0]!r}, give --columns prompt={texts[0]}")
        if layout.system:
            raise BadRow("its two texts have no prompt of their own, and so no place for the system message")
        sides = [Conversation([{"role": DOCUMENT, "content": record.value(side)}], []) for side in _SIDES]
        record.fields.remarks.append("are two whole texts with no prompt of their own, and get no template")
    return Pair((*sides,), **record.notes(read, *_SIDES))


def _answer(record: Record, side: str) -> list[Message]:
    """A text, a message, or a list of messages."""
    if not (record.holds_messages(side) or isinstance(record.value(side), dict)):
        return [{"role": "assistant", "content": record.text(side)}]
    if not (messages := record.messages(side)) or messages[-1]["role"] != "assistant":
        raise BadRow(f"field {record.names[side]!r} should end with the assistant's message")
    return messages


def _repeats_the_prompt(answer: list[Message]) -> bool:
    return answer[0]["role"] in ("system", "user")


def _after_the_common_start(answers: list[list[Message]]) -> _Split:
    pairs = zip(answers[0][:-1], answers[1][:-1], strict=False)
    same = [*(first == second for first, second in pairs), False].index(False)
    if not same or any(answer[same]["role"] != "assistant" for answer in answers):
        raise BadRow("the chosen and the rejected conversation do not start with the same prompt")
    return answers[0][:same], [answer[same:] for answer in answers]


def _from_messages(record: Record) -> _Split:
    """The messages end in the chosen answer. A rejected text stands for the last one, and a list for the last round."""
    whole, rejected = record.messages("messages"), _answer(record, "rejected")
    if len(whole) < 2 or whole[-1]["role"] != "assistant":
        raise BadRow(f"{record} hold no chosen answer. Name them with --columns chosen=...,rejected=...")
    if _repeats_the_prompt(rejected):
        return _after_the_common_start([whole, rejected])
    questions = [number for number, message in enumerate(whole) if message["role"] == "user"]
    start = questions[-1] + 1 if questions and record.holds_messages("rejected") else len(whole) - 1
    return whole[:start], [whole[start:], rejected]


def _from_sides(record: Record) -> tuple[_Split, str]:
    """With the role that the prompt was read from, if it has a field of its own."""
    answers = [_answer(record, side) for side in _SIDES]
    if record.names["chosen"] == "messages" and not _repeats_the_prompt(answers[1]):  # as `columns` may have it
        return (answers[0][:-1], [answers[0][-1:], answers[1]]), ""
    if any(map(_repeats_the_prompt, answers)):
        return _after_the_common_start(answers), ""
    if record.value("messages") and "prompt" not in record.layout.columns:
        return (record.messages("messages"), answers), "messages"
    if {"prompt", "query"} & record.names.keys():
        return (record.prompt(), answers), "prompt"
    texts = [record.value(side) for side in _SIDES]
    if not all(isinstance(text, str) for text in texts) or texts[0].split()[:1] != texts[1].split()[:1]:
        raise BadRow("it has no prompt. Name the field with --columns prompt=...")
    return ([], answers), ""
