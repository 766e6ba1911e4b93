"""From a record in any layout to a conversation in the form that chat templates take."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardtune.data.files import DECODER, BadRow, TypedNumber
from shardtune.errors import some_of

Message = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
# The fields that each role is looked for in, where `columns` does not name one.
_FIELDS = {
    "messages": ("messages", "conversations"),
    "prompt": ("instruction", "prompt"),
    "query": ("input", "context"),
    "response": ("output", "completion", "response"),
    "system": ("system",),
    "history": ("history",),
    "tools": ("tools",),
}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
REASONING_KEYS = ("reasoning_content", "thinking")


@dataclass(frozen=True)
class Conversation:
    """Messages that end with the assistant's. A message with `weight` 0 is context and is not trained."""

    messages: list[Message]
    tools: list[dict[str, Any]]


def to_conversation(record: Any, columns: Mapping[str, str], system: str | None) -> Conversation:
    """Read one record in Alpaca, ShareGPT, `messages` or prompt/completion form."""
    if isinstance(record, BadRow):
        raise record
    fields = _fields(record, "a row")
    if media := [name for name in _MEDIA if fields.get(name)]:
        raise BadRow(f"field {media[0]!r}: only text can be trained")
    for role, name in columns.items():
        if role in ("prompt", "response", "messages") and name.lower() not in fields:
            raise BadRow(f"there is no field {name!r}, which --columns names. The row has {some_of(record)}")
    names = _field_names(fields, columns)
    found = {role: fields.get(name) for role, name in names.items()}

    if found.get("messages") is not None and not {"prompt", "response"} & columns.keys():
        messages = _messages(found["messages"], names["messages"])
    elif "response" in names and {"prompt", "query"} & names.keys():
        messages = _exchange(found, names)
    else:
        raise BadRow(
            f"the fields {some_of(record) or '(none)'} are no known layout. Use instruction and output, prompt and "
            "completion, messages or conversations, or name the fields with --columns prompt=...,response=..."
        )

    own_system = _text(found.get("system"), "system")
    if messages and messages[0]["role"] == "system":
        if own_system and own_system != messages[0]["content"]:
            raise BadRow(f"field {names['system']!r} and the first message are two different system messages")
    elif own_system or system:
        messages.insert(0, {"role": "system", "content": own_system or system})
    while messages and messages[-1]["role"] != "assistant":  # nothing is trained after the last answer
        messages.pop()
    if not messages:
        raise BadRow("there is no assistant message to train on")
    if next(message["role"] for message in messages if message["role"] != "system") != "user":
        raise BadRow("the conversation must start with a user message")
    return Conversation(messages, _tools(found.get("tools")))


def _field_names(fields: dict[str, Any], columns: Mapping[str, str]) -> dict[str, str]:
    """The field that plays each role. Of several candidates, one that has a value wins."""
    names = {role: name.lower() for role, name in columns.items()}
    for role, candidates in _FIELDS.items():
        present = [name for name in candidates if name in fields and name not in names.values()]
        if role not in names and present:
            names[role] = next((name for name in present if fields[name] is not None), present[0])
    return names


def _exchange(found: dict[str, Any], names: dict[str, str]) -> list[Message]:
    """Alpaca and prompt/completion. Either side of the latter may be a list of messages, as in TRL."""
    messages: list[Message] = []
    history = _json(found.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow("field 'history' should be a list of [question, answer] pairs")
    for question, answer in history:
        messages.append({"role": "user", "content": _text(question, "history")})
        messages.append({"role": "assistant", "content": _text(answer, "history")})

    if isinstance(found.get("prompt"), list):
        messages += [{**message, "weight": 0} for message in _messages(found["prompt"], names["prompt"])]
    else:
        parts = [_text(found[role], names[role]) for role in ("prompt", "query") if role in found]
        messages.append({"role": "user", "content": "\n".join(part for part in parts if part)})
    if isinstance(found["response"], list):
        return messages + _messages(found["response"], names["response"])
    if found["response"] is None:
        raise BadRow(f"field {names['response']!r} is null")
    return [*messages, {"role": "assistant", "content": _text(found["response"], names["response"])}]


def _messages(value: Any, field: str) -> list[Message]:
    value = _json(value, field)
    if not isinstance(value, list):
        raise BadRow(f"field {field!r} should be a list of messages")
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def _message(item: Any, field: str) -> Message:
    fields = _fields(item, f"field {field!r}")
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    if role not in _ROLES:
        raise BadRow(f"field {field!r}: the role {role!r} is not one of {', '.join(_ROLES)}")
    content = fields.get("content", fields.get("value"))
    calls = _json(fields.get("tool_calls") or fields.get("function_call"), field)
    if role == "function_call":
        content, calls = "", _json(content, field)
    if content is None and not calls:
        raise BadRow(f"field {field!r} has no content")

    message: Message = {"role": _ROLES[role], "content": _content(content, field)}
    if calls:
        message["tool_calls"] = [_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if fields.get(key):
            message[key] = _text(fields[key], f"{field}.{key}")
    if (weight := fields.get("weight")) is not None:
        if weight not in (0, 1):
            raise BadRow(f"field {field!r}: weight should be 0 or 1")
        message["weight"] = weight
    return message


def _content(value: Any, field: str) -> str:
    if not isinstance(value, list):
        return _text(value, field)
    for part in value:
        if not isinstance(part, dict) or part.get("type") != "text":
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise BadRow(f"field {field!r} holds a part of type {kind}, and only text can be trained")
    return "".join(_text(part.get("text"), field) for part in value)


def _call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"field {field!r}: a tool call needs a name")
    arguments = _json(function.get("arguments", function.get("parameters")), field) or {}
    if not isinstance(arguments, dict):
        raise BadRow(f"field {field!r}: a tool call's arguments should be an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(value: Any) -> list[dict[str, Any]]:
    tools = _json(value, "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("field 'tools' should be a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be a JSON object")
    return {key.strip().lower(): item for key, item in value.items()}


def _json(value: Any, field: str) -> Any:
    """The value itself, or what it spells if it is JSON inside a string."""
    if not isinstance(value, str):
        return value
    try:
        return DECODER.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRow(f"field {field!r} holds text that should be JSON") from None


def _text(value: Any, field: str) -> str:
    if isinstance(value, dict | list):
        raise BadRow(f"field {field!r} should be text, not a JSON {'object' if isinstance(value, dict) else 'list'}")
    if isinstance(value, TypedNumber):
        return value.text
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)
