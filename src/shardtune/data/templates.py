"""From a conversation to token ids, and which of them are trained."""

import json
from dataclasses import dataclass
from typing import Any, Protocol

import jinja2
import numpy as np
from numpy.typing import NDArray

from shardtune.data.conversations import REASONING_KEYS, Conversation, Message
from shardtune.data.fallback import system_as_user, tools_as_text, uses_tools
from shardtune.data.files import BadRow
from shardtune.data.turns import TurnFinder
from shardtune.errors import UserError
from shardtune.text_files import read_text

# The default template as saved with the tokenizer, for inference.
DEFAULT_JINJA = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ 'System: ' + message.content + eos_token + '\\n' }}"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token + '\\n' }}"
    "{% else %}{{ 'Human: ' + message.content + eos_token + '\\nAssistant:' }}{% endif %}"
    "{% endfor %}"
)


@dataclass(frozen=True)
class Encoded:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    fell_back: bool  # tools or the system message were written as plain text


class Template(Protocol):
    name: str

    def encode(self, conversation: Conversation, last_turn_only: bool = False) -> Encoded: ...


def choose_template(tokenizer: Any, template: str) -> Template:
    """The template that the option names. It also becomes the tokenizer's, and so is saved with the result."""
    # Text rendered by DEFAULT_JINJA would be tokenised whole, and not piece by piece as the run that saved it did.
    if template not in ("auto", "default") and (source := read_text(template)) != DEFAULT_JINJA:
        tokenizer.chat_template = source
        return ChatTemplate(tokenizer, template)
    if template == "auto" and tokenizer.chat_template not in (None, "", DEFAULT_JINJA):
        return ChatTemplate(tokenizer, "the tokenizer's own")
    tokenizer.chat_template = DEFAULT_JINJA
    return DefaultTemplate(tokenizer)


def _trained_turns(conversation: Conversation, last_turn_only: bool) -> list[int]:
    turns = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    return [turn for turn in turns[-1 if last_turn_only else 0 :] if conversation.messages[turn].get("weight", 1)]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character (a lone surrogate such as \\ud83d)") from None
    return text


class DefaultTemplate:
    """LLaMA-Factory's `default`: every literal and every text is tokenised on its own, and there is no BOS."""

    name = "default"

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The default template ends each turn with the EOS token, and this tokenizer has none.")
        self._tokenizer = tokenizer
        end = [tokenizer.eos_token_id]
        self._frames = {
            "system": (self._ids("System: "), end + self._ids("\n")),
            "user": (self._ids("Human: "), end + self._ids("\nAssistant:")),
            "assistant": ([], end + self._ids("\n")),
        }

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(_checked(text), add_special_tokens=False, verbose=False))

    def encode(self, conversation: Conversation, last_turn_only: bool = False) -> Encoded:
        plain = tools_as_text(conversation)
        turns = _trained_turns(plain, last_turn_only)
        ids: list[int] = []
        trained: list[bool] = []
        for index, message in enumerate(plain.messages):
            if any(key in message for key in REASONING_KEYS):
                raise BadRow("the default template has no place for reasoning. Put it into the message's content")
            before, after = self._frames[message["role"]]
            piece = before + self._ids(message["content"]) + after
            ids += piece
            trained += [index in turns] * len(piece)
        return Encoded(np.array(ids, np.int32), np.array(trained), uses_tools(conversation))


class ChatTemplate:
    """A Jinja template. The ids are those of `apply_chat_template` on the whole conversation."""

    def __init__(self, tokenizer: Any, name: str) -> None:
        if not tokenizer.is_fast:
            raise UserError("Masking a chat template needs a tokenizer that reports offsets. Use --template default.")
        self.name = name
        self._tokenizer = tokenizer
        self._losses: dict[str, str | None] = {}
        special = [token.content for token in tokenizer.added_tokens_decoder.values()]
        try:
            self._turns = TurnFinder(self._render, special, tokenizer.eos_token)
        except BadRow as error:
            raise UserError(f"The chat template ({name}) cannot render a plain conversation: {error}.") from None

    def _render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        messages = [{key: value for key, value in m.items() if key != "weight"} for m in conversation.messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the template fails with: {str(error).rstrip('.')}") from None
        return text

    def encode(self, conversation: Conversation, last_turn_only: bool = False) -> Encoded:
        kept = self._renderable(conversation)
        text = _checked(self._render(kept))
        _refuse_lost_reasoning(kept.messages[-1], text)
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(tokens["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for turn in _trained_turns(kept, last_turn_only):
            for start, end in self._turns.spans(kept, text, turn):
                # Some tokenizers trim spaces off a token's offsets, which leaves a token of spaces no width.
                trained |= (ends > start) & ((starts < end) | (ends == end))
        return Encoded(np.array(tokens["input_ids"], np.int32), trained, kept is not conversation)

    def _renderable(self, conversation: Conversation) -> Conversation:
        """The conversation itself, or its first fallback form of which the template loses nothing."""
        if (loss := self._loss(conversation)) is None:
            return conversation
        plain = tools_as_text(conversation)
        for form in (system_as_user(conversation), plain, system_as_user(plain)):
            if self._loss(form) is None:
                return form
        raise BadRow(loss)

    def _loss(self, conversation: Conversation) -> str | None:
        """What the template would drop of a conversation of this shape, found by rendering one of unique words."""
        words: dict[str, str] = {}

        def word(what: str) -> str:
            words[made := f"w{len(words)}qzx"] = what
            return made

        def outline(message: Message, number: int) -> Message:
            what = f"message {number} ({message['role']})"
            made: Message = {"role": message["role"], "content": word(what) if message["content"].strip() else ""}
            made |= {key: "a" * 9 for key in ("name", "tool_call_id") if key in message}
            for call in message.get("tool_calls", ()):
                function = {"name": word(f"a tool call in {what}"), "arguments": {"a": word(f"a tool call in {what}")}}
                made.setdefault("tool_calls", []).append(
                    {**call, **({"id": "a" * 9} if "id" in call else {}), "function": function}
                )
            return made

        messages = [outline(message, number) for number, message in enumerate(conversation.messages, 1)]
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        tools = [
            {"type": "function", "function": {"name": word("the tools"), "description": "a", "parameters": parameters}}
            for _ in conversation.tools[:1]
        ]
        shape = json.dumps([messages, tools])
        if shape not in self._losses:
            try:
                text = self._render(Conversation(messages, tools))
                lost = [what for made, what in words.items() if made not in text]
                self._losses[shape] = f"the template drops {lost[0]}" if lost else None
            except BadRow as error:
                self._losses[shape] = str(error)
        return self._losses[shape]


def _refuse_lost_reasoning(answer: Message, text: str) -> None:
    """Templates may drop the reasoning of earlier turns, as at inference. The last turn's is there to be trained."""
    thoughts = [answer.get(key, "") for key in REASONING_KEYS]
    if "</think>" in answer["content"]:
        thoughts.append(answer["content"].partition("</think>")[0].rpartition("<think>")[2])
    if any(thought.strip() not in text for thought in thoughts):
        raise BadRow("the template drops the reasoning of the last answer. Give a --template that keeps it")
