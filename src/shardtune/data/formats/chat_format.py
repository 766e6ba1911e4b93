"""The base of the row formats that go through a chat template, and so can be asked for generated answers."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from shardtune.data.chat.choosing import template_of
from shardtune.data.chat.messages import Conversation
from shardtune.data.chat.templates import Template
from shardtune.data.row_format import R, RowFormat
from shardtune.options.data import DataOptions


class ChatFormat(RowFormat[R]):
    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        self._template = template_of(tokenizer, options, options)
        self.tokenizer, self.date = tokenizer, self._template.date

    @property
    def template(self) -> Template:
        return self._template

    @property
    def image_reader(self) -> Any:
        return self._template.images

    def _with_unread_settings(self, reading: R) -> R:
        conversation, template = self.conversation(reading), self._template
        unread = [f"chat_template_kwargs.{name}" for name in conversation.settings if not template.reads(name)]
        if any("name" in one and one["role"] != "tool" for one in conversation.messages) and not template.prints_names:
            unread.append("messages[].name")
        return replace(reading, unused=(*reading.unused, *unread)) if unread else reading

    def _describe_template(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._template.settings.items())
        return f"Template: {self._template.name}{f', with {settings}' if settings else ''}."

    @abstractmethod
    def conversation(self, reading: R) -> Conversation:
        """With the answers that generated ones are compared with."""
