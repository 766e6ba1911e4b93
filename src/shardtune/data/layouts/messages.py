"""A list of messages in any provider's spelling, as ours."""

from collections.abc import Iterator
from typing import Any

from shardtune.data.chat.messages import HOLES, REASONING, REASONING_KEYS, WEIGHT, Hole, Message
from shardtune.data.layouts.converter import Part
from shardtune.data.layouts.fields import EMPTY, Fields, as_json, as_text, decoded, objects_in
from shardtune.data.layouts.images import is_an_image, take_image
from shardtune.data.layouts.layout import CALL, Layout
from shardtune.data.layouts.marks import holes_between, take_mark
from shardtune.data.layouts.providers import CONVERTERS
from shardtune.data.layouts.tools import as_calls, text_and_calls
from shardtune.data.records import BadRow
from shardtune.errors import some_of

MARKED = "have answers, or parts of them, that are marked not to be trained"
_UNTRAINED_CALL = "field {!r}: a tool call can be left untrained only with its whole message"
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_OF_A_PIECE = ("loss", "loss_scale")  # with these, ms-swift splits one answer into messages to mark them apart
_Marked = tuple[Part, bool | None]  # with whether it says that it is to be trained


def as_messages(value: Any, field: str, layout: Layout, row: Fields) -> list[Message]:
    value = decoded(value, field)
    if isinstance(value, dict) and "messages" in value:
        row = row.open(value, field)
        value, field = decoded(row.take("messages"), field), "messages"
    elif isinstance(value, dict) and isinstance(value.get("role", value.get("from")), list):
        try:  # in columns, as `datasets` stores a Sequence
            value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
        except (TypeError, ValueError):
            raise BadRow(f"field {field!r} should be a list of messages, or hold lists of one length") from None
    if not isinstance(value, list | dict):
        raise BadRow(f"field {field!r} should be a list of messages")
    messages: list[Message] = []
    items = row.open_each(value, field)
    in_pieces = any(item.get(key) is not None for item in items for key in _OF_A_PIECE)
    for item in items:
        several = next(filter(None, (converter.messages(item) for converter in CONVERTERS)), None)
        for one in [Fields(made, item.path, row) for made in several] if several else [item]:
            _append(messages, one, layout, in_pieces)
    return messages


def spells_messages(value: Any, layout: Layout) -> list[str]:
    """For a field that may as well be text: the roles of its messages, if it is a string that spells some."""
    items = objects_in(value) if isinstance(value, str) else []
    items = objects_in(items[0]["messages"]) if len(items) == 1 and "messages" in items[0] else items
    role, content = layout.tags.get("role", "role"), layout.tags.get("content", "content")
    roles = [layout.roles.get(str(item.get(role, item.get("from"))).lower(), "") for item in items]
    have_text = all(item.keys() & {content, "value", "parts", "tool_calls"} for item in items)
    return roles if all(roles) and have_text else []


def _are_texts(parts: Any) -> bool:
    return bool(objects := objects_in(parts)) and all({*one} - {"type"} == {"text"} for one in objects)


def as_content(value: Any, field: str, role: str, row: Fields) -> Message:
    """A message from a field that holds only its text or its parts, such as the system prompt."""
    objects = objects_in(value)
    if len(objects) == 1 and "parts" in objects[0] and (not isinstance(value, str) or _are_texts(objects[0]["parts"])):
        (whole := row.open(value, field)).take("role")
        value = whole.take("parts")
    elif isinstance(value, str) and _are_texts(objects):
        value = objects
    holder = Fields({}, field, row)
    return _assembled(role, [*_parts(value, holder, "")], None, holder)


def _append(messages: list[Message], item: Fields, layout: Layout, in_pieces: bool = False) -> None:
    spelling = str(item.take(layout.tags.get("role", "role").lower(), "from")).strip().lower()
    if (role := layout.roles.get(spelling)) is None:
        raise BadRow(f"field {item.path!r}: the role {spelling!r} is not one of {', '.join(layout.roles)}")
    item.refuse_media()
    content = item.take(layout.tags.get("content", "content").lower(), "value", "refusal")
    calls = decoded(item.take("tool_calls") or item.take("function_call"), f"{item.path}.tool_calls")
    if role == CALL and not calls:
        content, calls = text_and_calls(content)
    elif role == "tool" and (isinstance(content, dict) or (isinstance(content, list) and not _has_parts(content))):
        content = as_json(content)
    elif role != "tool" and isinstance(content, str) and _has_parts(objects_in(content)):
        item.remarks.append("have a message whose text looks like parts in JSON, and is read as the text that it is")
    if content is None and not calls:
        raise BadRow(f"field {item.path!r} has no content{_among(item)}")

    parts = [*_reasoning(item)] if role in ("assistant", CALL) else []
    parts += [*_parts(content, item, "content"), *[(Part("call", calls), None)] * bool(calls)]
    for part, _ in parts:
        if part.kind == "result":
            _append(messages, Fields(part.value, item.path, item), Layout())
    if not (own := [one for one in parts if one[0].kind != "result"]) and parts:
        take_mark(item)
        return
    message = _assembled("assistant" if role == CALL else role, own, take_mark(item), item)
    message |= {key: as_text(item.pop(key), f"{item.path}.{key}") for key in ("name", "tool_call_id") if item.get(key)}
    is_bare_call = role == CALL and "tool_calls" in message and not message["content"] and REASONING not in message
    if messages and messages[-1]["role"] == message["role"] == "assistant":
        is_piece = in_pieces and "tool_calls" not in messages[-1] and REASONING not in message
        if is_bare_call or is_piece:
            message = _joined(messages.pop(), message, item.path)
    messages.append(message)


def _joined(first: Message, second: Message, field: str) -> Message:
    """Two messages that are one turn of the assistant's."""
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    whole = first | {"content": first["content"] + second["content"]} | ({"tool_calls": calls} if calls else {})
    if not (first.get(WEIGHT, 1) or second.get(WEIGHT, 1)):
        return whole
    holes = list[Hole]()
    for piece, shift in ((first, 0), (second, len(first["content"]))):
        if not piece.get(WEIGHT, 1) and "tool_calls" in piece:
            raise BadRow(_UNTRAINED_CALL.format(field))
        everything = [Hole(key, 0, len(piece[key])) for key in ("content", REASONING) if key in piece]
        own = piece.get(HOLES, ()) if piece.get(WEIGHT, 1) else everything
        holes += [Hole(key, start + shift, end + shift) for key, start, end in own]
    whole.pop(WEIGHT, None)
    return whole | {HOLES: holes} if holes else whole


def _among(fields: Fields) -> str:
    others = [key for key, value in fields.items() if value not in EMPTY]
    return f", but only {some_of(map(repr, others))}" if others else ""


def _has_parts(content: list[Any]) -> bool:
    parts = (part for part in content if isinstance(part, dict))
    return any(
        str(kind := part.get("type")).startswith(("text", "image", "input_image", "audio"))
        or (kind == "document" and "source" in part)
        for part in parts
    )


def _reasoning(item: Fields) -> Iterator[_Marked]:
    if keys := [key for key in REASONING_KEYS if item.get(key) and item[key] is not True]:
        value = item[keys[0]]
        for key in (key for key in keys if item[key] == value):  # some servers write it under two names
            del item[key]
        yield from ((Part("reasoning", part.value), mark) for part, mark in _parts(value, item, keys[0]))


def _parts(content: Any, outer: Fields, name: str) -> Iterator[_Marked]:
    """With text as the value of each that is text or reasoning."""
    field = f"{outer.path}.{name}".strip(".")
    for index, item in enumerate(content if isinstance(content, list) else [content]):
        if not isinstance(item, dict):
            yield Part("text", as_text(item, field)), None
            continue
        fields = outer.open(item, f"{name}[{index}]")
        if is_an_image(fields):
            mark = take_mark(fields)
            yield Part("text", take_image(fields)), mark
            continue
        part = next(filter(None, (converter.part(fields) for converter in CONVERTERS)), None)
        kind, mark = fields.take("type"), take_mark(fields)
        if part is None and kind not in _TEXT_TYPES:
            raise BadRow(f"field {field!r} holds a part of type {kind}, and only text and images can be trained")
        part = part or Part("text", fields.take("text", "value", "content"))
        if part.value is None and _among(fields):
            raise BadRow(f"field {fields.path!r} has no text{_among(fields)}, and only text and images can be trained")
        if part.kind in ("call", "result"):
            yield part, mark
        else:
            inner = _parts(part.value, fields, part.kind)
            yield from ((Part(part.kind, one.value), mark if own is None else own) for one, own in inner)


def _assembled(role: str, parts: list[_Marked], mark: bool | None, item: Fields) -> Message:
    """A part's mark overrules the message's."""
    message: Message = {"role": role, "content": ""}
    holes, calls_are_trained = list[Hole](), set[bool]()
    for (kind, value), own in parts:
        if kind != "text" and role != "assistant":
            raise BadRow(f"field {item.path!r} holds a {kind} part, which only the assistant's messages can")
        is_trained = mark is not False if own is None else own
        if kind == "call":
            if calls := as_calls(value, item, "tool_calls"):
                message.setdefault("tool_calls", []).extend(calls)
                calls_are_trained.add(is_trained)
        elif value:
            before = message.get(key := REASONING if kind == "reasoning" else "content", "")
            message[key] = before + value
            holes += [Hole(key, len(before), len(message[key]))] * (not is_trained)
    if (detail := item.take("train_detail", "training_detail")) not in EMPTY:
        between = holes_between(item, item.open_each(detail, "train_detail"), len(message["content"]))
        holes = [hole for hole in holes if hole.key != "content"] + between
    if role in ("system", "user", "tool"):
        if mark or any(own for _, own in parts):
            item.remarks.append("mark a message that is not the assistant's to be trained, which needs train_on_prompt")
        return message
    if not holes and False not in calls_are_trained and (mark is not False or message["content"] or calls_are_trained):
        return message
    item.remarks.append(MARKED)
    left = len(message["content"]) + len(message.get(REASONING, "")) - sum(end - start for _, start, end in holes)
    if not left and True not in calls_are_trained:
        return message | {WEIGHT: 0}
    if False in calls_are_trained:
        raise BadRow(_UNTRAINED_CALL.format(item.path))
    return message | {HOLES: holes}
