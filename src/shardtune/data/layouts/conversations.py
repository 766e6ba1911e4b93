"""A record in any layout as a conversation."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardtune.data.chat.messages import DOCUMENT, WEIGHT, Conversation, Message, answered_calls
from shardtune.data.images.sources import ImageSource
from shardtune.data.layouts.fields import IMAGE_FIELDS, Fields, as_text, decoded
from shardtune.data.layouts.images import listed_images, place_images
from shardtune.data.layouts.layout import RARER_FIELDS, Layout, field_names, row_fields
from shardtune.data.layouts.messages import as_content, as_messages, spells_messages
from shardtune.data.layouts.providers import CONVERTERS
from shardtune.data.layouts.tools import as_tools
from shardtune.data.records import MOST_CHARACTERS, MOST_MESSAGES, TOO_LARGE, BadRow
from shardtune.data.row_format import unused_fields
from shardtune.errors import some_of
from shardtune.options.templates import SWITCHES, typed

_LAYOUT_NAMES = {"instruction": "Alpaca", "conversations": "ShareGPT", "contents": "Gemini"}


class Record:
    """A record's fields by their roles. It remembers which have been read."""

    def __init__(self, record: Any, layout: Layout, usual: Mapping[str, tuple[str, ...]]) -> None:
        self.layout, self.fields = layout, row_fields(record, layout, takes_images=True)
        self._own, self._read, self._given = (*self.fields,), list[str](), record
        for converter in CONVERTERS:
            converter.row(self.fields)
        # A field that `columns` names may be one that a converter has taken apart.
        columns = {role: name for role, name in layout.columns.items() if not self._is_taken(name.lower())}
        aliases = {
            role: name for role, name in self.fields.aliases.items() if name not in map(str.lower, columns.values())
        }
        self.names = field_names(self.fields, aliases | columns, usual)
        if self.names.keys().isdisjoint(("messages", "text")):
            rarer = {role: names for role, names in RARER_FIELDS.items() if role in usual}
            self.names = field_names(self.fields, columns | self.names, rarer)

    def _is_taken(self, name: str) -> bool:
        return name in self._own and name not in self.fields

    def __str__(self) -> str:
        return f"the fields {some_of(self._given) or '(none)'}"

    def value(self, role: str) -> Any:
        return self.fields[self.names[role]] if role in self.names else None

    def take(self, role: str) -> Any:
        self._read += [self.names[role]] if role in self.names else []
        return self.value(role)

    def text(self, role: str) -> str:
        return as_text(self.take(role), self.names.get(role, role))

    def holds_messages(self, role: str, first: Iterable[str] = ("system", "user", "assistant")) -> bool:
        """Or text. A string counts if it spells messages that begin with one of these roles."""
        if {*spells_messages(self.value(role), self.layout)[:1]} & {*first}:
            self.fields.remarks.append("hold messages as JSON inside a string, which is decoded")
            return True
        return isinstance(self.value(role), list)

    def messages(self, role: str) -> list[Message]:
        return as_messages(self.take(role), self.names[role], self.layout, self.fields)

    def prompt(self) -> list[Message]:
        """The history and the prompt, which may be a list of messages, as in TRL."""
        messages: list[Message] = []
        history = decoded(self.take("history"), "history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadRow("field 'history' should be a list of [question, answer] pairs")
        for question, answer in history:
            messages.append({"role": "user", "content": as_text(question, "history")})
            messages.append({"role": "assistant", "content": as_text(answer, "history")})
        # A transcript that goes on in another field, or has its answer already, is a text about a conversation.
        is_quoted = self.value("query") or spells_messages(self.value("prompt"), self.layout)[-1:] == ["assistant"]
        if self.holds_messages("prompt", () if is_quoted else ("system", "user")):
            return messages + [message | {WEIGHT: 0} for message in self.messages("prompt")]
        return [*messages, {"role": "user", "content": "\n".join(filter(None, map(self.text, ("prompt", "query"))))}]

    def conversations(self, *sides: list[Message]) -> list[Conversation]:
        """These messages, with the record's system message, tools and settings."""
        system = as_content(self.take("system"), self.names.get("system", ""), "system", self.fields)["content"]
        tools, settings = as_tools(self.take("tools"), self.names.get("tools", ""), self.fields), self._settings()
        listed, needs_marks = self._images()
        for messages in sides:
            if len(messages) > MOST_MESSAGES:
                raise BadRow(f"it has more than {MOST_MESSAGES:,} messages")
            messages[:0] = _opening(messages, system, self.layout.system)
            place_images(messages, listed, needs_marks, self.fields)
            self.fields.remarks += _frame(messages)
            _match_results(messages)
        images = [ImageSource(given, self.layout.image_folders) for given in self.fields.images]
        return [Conversation(messages, tools, settings, images) for messages in sides]

    def _images(self) -> tuple[list[str | bytes], bool]:
        """Those in a field of their own, and whether each needs a mark."""
        roles = [role for role in ("images", "image") if role in self.names]
        named = [role for role in roles if role in self.layout.columns]
        found = {role: listed_images(self.take(role), self.names[role], self.fields) for role in named or roles}
        present = {self.names[role] for role, images in found.items() if images}
        if len(present := present | {name for name in IMAGE_FIELDS if self.fields.get(name) and not named}) > 1:
            raise BadRow(
                f"it has images in two fields, {some_of(sorted(present))}. Choose one with --columns image=FIELD"
            )
        return found.get("images") or found.get("image") or [], bool(found.get("images"))

    def refuse_images(self) -> None:
        if self._images()[0] or self.fields.images:
            raise BadRow("it is a plain text with images. Images can be trained only in a conversation")

    def _settings(self) -> dict[str, Any]:
        own = decoded(self.fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(own, dict):
            raise BadRow("field 'chat_template_kwargs' should be a JSON object")
        switches = {name: self.fields.pop(name) for name in SWITCHES if self.fields.get(name) not in (None, "")}
        return {name: typed(value) for name, value in (switches | own).items() if value is not None}

    @property
    def unread(self) -> tuple[str, ...]:
        return *unused_fields(self.fields, self._read), *self.fields.left_inside()

    def notes(self, *roles: str) -> dict[str, Any]:
        """For the `Reading`, whose layout is named for these roles' fields."""
        name = "/".join(self.names[role] for role in roles if role in self.names)
        remarks = (*dict.fromkeys(self.fields.remarks),)
        return {"layout": name, "fields": self._own, "unused": self.unread, "remarks": remarks}


def to_conversation(given: Any, layout: Layout, needs_answer: bool = True) -> Conversation:
    """Unless it `needs_answer`, a record that lacks the last gets an empty one."""
    record, columns = Record(given, layout, layout.candidates), layout.columns
    fields, names = record.fields, record.names
    if not needs_answer and record.value("response") is None:
        names.pop("response", None)
    tag, label = (str(fields.get(name)).strip().lower() for name in ("kto_tag", "label"))
    if tag in ("false", "0") or (label == "false" and "text" not in fields and "label" not in names.values()):
        raise BadRow("its label is false, so it is an answer to avoid, which is for the recipe kto")
    is_preference = {"chosen", "rejected"} <= fields.keys() | names.keys()
    has_prompt = {"prompt", "query"} & names.keys() and "text" not in columns
    # LLaMA-Factory's registry calls a document's field its prompt.
    document = "prompt" if names.get("prompt") in ("text", "content") else "text"

    read: tuple[str, ...]
    if record.value("messages") not in (None, "") and not {"prompt", "response", "text"} & columns.keys():
        messages, read = record.messages("messages"), ("messages",)
        if needs_answer and is_preference and messages and messages[-1]["role"] != "assistant":
            raise BadRow("it is a preference pair (chosen and rejected), which is for the recipe dpo")
    elif "response" in names and has_prompt:
        messages, read = record.prompt() + _answer(record), ("prompt", "response")
    elif not needs_answer and has_prompt:
        messages, read = record.prompt(), ("prompt", "query")
    elif "text" in columns or (names.keys() & {"prompt", "response", "text"} == {document} and not is_preference):
        messages, read = [_document(record, document)], (document,)
    else:
        raise BadRow(
            f"{record} are no known layout. Use instruction and output, prompt and completion, messages or text, or "
            "name the fields with --columns prompt=...,response=..."
        )

    found = Conversation(messages, [])
    if not messages or messages[0]["role"] != DOCUMENT:
        if not needs_answer and messages and messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        (found,) = record.conversations(messages)
    else:
        record.refuse_images()
    if sum(len(message["content"]) for message in messages) > MOST_CHARACTERS:
        raise BadRow(TOO_LARGE)
    notes = record.notes(*read)
    notes["layout"] = _LAYOUT_NAMES.get(notes["layout"].partition("/")[0], notes["layout"])
    return Conversation(messages, found.tools, found.settings, found.images, **notes)


def lone_message(fields: Fields, layout: Layout, role: str) -> str | None:
    """The text of a record whose `messages` are just one, as ms-swift has for a document or a text to classify."""
    messages = as_messages(fields["messages"], "messages", layout, fields) if fields.get("messages") else []
    if fields.images:
        raise BadRow("its message holds an image, and this recipe trains only text")
    match messages:
        case [{"role": found, "content": str(text), **rest}] if found == role and not rest:
            return text
    return None


def _document(record: Record, role: str) -> Message:
    if record.fields.aliases.get("text") == record.names[role]:  # a converter has made it parts
        return as_content(record.take(role), record.names[role], DOCUMENT, record.fields)
    return {"role": DOCUMENT, "content": record.text(role)}


def _answer(record: Record) -> list[Message]:
    is_one_object = str(record.value("response")).lstrip().startswith("{")  # as an answer in JSON would be
    if record.holds_messages("response", () if is_one_object else ["assistant"]):
        return record.messages("response")
    if record.value("response") is None:
        raise BadRow(f"field {record.names['response']!r} is null")
    return [{"role": "assistant", "content": record.text("response")}]


def _match_results(messages: list[Message]) -> None:
    """Each gets its call's name, and they take their calls' order, since many templates print no id."""
    answered = answered_calls(messages)
    results = [
        {"name": messages[caller]["tool_calls"][place]["function"]["name"]} | messages[number]
        for number, (caller, place) in sorted(answered.items(), key=lambda pair: pair[1])
    ]
    for number, result in zip(answered, results, strict=True):
        messages[number] = result


def _opening(messages: list[Message], own_system: str, usual_system: str | None) -> list[Message]:
    """The system message, unless they begin with one."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": own_system or usual_system}] * bool(own_system or usual_system)
    if own_system and own_system != messages[0]["content"]:
        raise BadRow("the system field and the first message are two different system messages")
    return []


def _frame(messages: list[Message]) -> list[str]:
    """End with the last answer. Returns the remarks."""
    remarks = ["end in messages that have no answer, which are left out"] * (
        messages[-1:] != [] and messages[-1]["role"] != "assistant"
    )
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if not messages:
        raise BadRow("there is no assistant message to train on")
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise BadRow("there is no user message before the answer")
    for greeting in messages[: roles.index("user")]:
        if greeting["role"] == "assistant":
            greeting[WEIGHT] = 0  # nothing prompts it
    for role, remark in (("user", "have an empty prompt"), ("assistant", "have an empty answer before the last")):
        if any(m["role"] == role and not m["content"].strip() and "tool_calls" not in m for m in messages[:-1]):
            remarks.append(remark)
    return remarks
