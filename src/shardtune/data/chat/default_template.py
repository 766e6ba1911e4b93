"""The plain template, for a tokenizer that has none of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardtune.data.chat.fallback import tools_as_text, uses_tools
from shardtune.data.chat.holes import outside_holes
from shardtune.data.chat.messages import (
    HOLES,
    Conversation,
    Message,
    trained_turns,
)
from shardtune.data.chat.reasoning import (
    in_tags,
)
from shardtune.data.chat.templates import Template
from shardtune.data.images.reader import ImageReader
from shardtune.data.records import whole_characters
from shardtune.data.row_format import Encoded
from shardtune.data.tokens import token_ids
from shardtune.errors import UserError

# The default template as saved with the tokenizer, for inference.
DEFAULT_JINJA = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ 'System: ' + message.content + eos_token + '\\n' }}"
    "{% elif message.role == 'assistant' %}{{ message.content + eos_token + '\\n' }}"
    "{% else %}{{ 'Human: ' + message.content + eos_token + '\\nAssistant:' }}{% endif %}"
    "{% endfor %}"
)
_LABELS = {"system": "System: ", "user": "Human: ", "assistant": ""}


class DefaultTemplate(Template):
    """LLaMA-Factory's `default`: each piece between EOS tokens and turns is tokenised on its own, with no BOS."""

    def __init__(self, tokenizer: Any, images: ImageReader | None = None) -> None:
        super().__init__(tokenizer, "default", images)
        if tokenizer.eos_token_id is None:
            raise UserError("The default template ends each turn with the EOS token, and this tokenizer has none.")
        ends = token_ids(tokenizer, ["\n", "\nAssistant:"])
        newline, assistant = (np.insert(ids, 0, tokenizer.eos_token_id) for ids in ends)
        self._ends = {"system": newline, "user": assistant, "assistant": newline}

    def _draft(self, conversation: Conversation, last_turn_only: bool) -> tuple[list[Message], list[int], bool]:
        tagged = replace(conversation, messages=[*map(in_tags, conversation.messages)])
        plain = tools_as_text(tagged) if (falls_back := uses_tools(tagged)) else tagged
        messages = [*plain.messages]
        for number, message in enumerate(messages):
            whole_characters(message["content"])
            if message.get(HOLES):
                messages[number] = message | {"mask": outside_holes(self.tokenizer, message)}
        return messages, trained_turns(plain, last_turn_only), falls_back

    def _finish(self, drafts: Sequence[tuple[list[Message], list[int], bool]]) -> list[Encoded]:
        texts = iter(
            token_ids(self.tokenizer, [_LABELS[m["role"]] + m["content"] for draft in drafts for m in draft[0]])
        )
        finished = []
        for messages, turns, fell_back in drafts:
            parts, edges = [], [0]
            for message in messages:
                parts += [next(texts), self._ends[message["role"]]]
                edges.append(edges[-1] + len(parts[-2]) + len(parts[-1]))
            trained = np.zeros(edges[-1], bool)
            for turn in turns:
                trained[edges[turn] : edges[turn + 1]] = True
                trained[edges[turn] :][: len(parts[2 * turn])] = messages[turn].get("mask", True)
            finished.append(Encoded(np.concatenate(parts), trained, fell_back))
        return finished
