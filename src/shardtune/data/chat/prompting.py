"""Asking for an answer as the training did. A reasoning template's own prompt may open or close a `<think>` block, and
the trained answers may have begun in the other way."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardtune.console import warn
from shardtune.data.chat.messages import DOCUMENT, REASONING, Conversation, Message
from shardtune.data.chat.templates import Template
from shardtune.data.records import BadRow
from shardtune.data.tokens import Ids

_PROBE = Conversation([{"role": "user", "content": "Q"}, {"role": "assistant", "content": ""}], [])
_SHOWN_TOKENS = 4


@dataclass(frozen=True)
class Prompter:
    template: Template
    reasons: bool | None = None  # whether the trained answers do. None leaves it to the template.

    def ids(self, conversation: Conversation) -> Ids:
        """What asks for the last message, or for more of a document. May raise `BadRow`."""
        *earlier, last = conversation.messages
        if last["role"] == DOCUMENT:
            return self.template.opening_ids(last["content"])
        self.template.read_images([conversation])
        self.template.check_images(conversation)
        calls = {"tool_calls": last["tool_calls"]} if "tool_calls" in last else {}  # they may need the fallback form

        def asking_for(answer: Message) -> Conversation:
            return replace(conversation, messages=[*earlier, {"role": "assistant", **answer, **calls}])

        if self.reasons is not None:
            with suppress(BadRow):  # the template has no place for such an answer
                answer = {"content": "A"} | ({REASONING: "T"} if self.reasons else {})
                return self.template.trained_prompt_ids(asking_for(answer))
        return self.template.prompt_ids(asking_for({"content": "" if calls else "A"}))

    def depends_on_the_answers(self) -> bool:
        """For most templates it does not."""
        own, *others = (replace(self, reasons=reasons).ids(_PROBE) for reasons in (None, False, True))
        return not all(np.array_equal(own, other) for other in others)

    def warn_of_other_servers(self) -> None:
        own, trained = Prompter(self.template).ids(_PROBE), self.ids(_PROBE)
        if not np.array_equal(own, trained):
            ends = [self.template.tokenizer.decode(ids[-_SHOWN_TOKENS:].tolist()) for ids in (trained, own)]
            warn(
                f"The answers were trained {'with' if self.reasons else 'without'} reasoning, so they get "
                f"a prompt that ends in {ends[0]!r}. The template's usual prompt differs, and ends in {ends[1]!r}. In "
                f"a server, give the template enable_thinking={bool(self.reasons)}, if it has that switch."
            )


def prompter_of(template: Template, trained_with: Mapping[str, Any]) -> Prompter:
    """For a saved result, by what its folder tells."""
    return Prompter(template, trained_with.get("answers_reason"))
