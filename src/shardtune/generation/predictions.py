"""From generated tokens to texts: the whole answer, and its part after any reasoning."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardtune.data.chat.messages import DOCUMENT, REASONING, Conversation
from shardtune.data.chat.templates import Template
from shardtune.data.diagnostics.images import decoded
from shardtune.data.images.sources import IMAGE_TAG
from shardtune.data.questions import Question
from shardtune.data.records import BadRow
from shardtune.data.tokens import Ids
from shardtune.generation.tool_calls import ExpectedCalls, Verdict

_THOUGHT, _ANSWER, _OPEN, _CLOSE = "qzxthought", "qzxanswer", "<think>", "</think>"
_PROMPT_END = 16  # tokens, among which a prompt opens the reasoning if it does


@dataclass(frozen=True)
class Prediction:
    question: Question
    record: dict[str, Any]  # prompt, predict and label, as in predictions.jsonl
    answer: str  # without its reasoning
    expected: str | None  # likewise. None if the row has no answer, or calls a tool.
    calls: Verdict | None  # if the row calls one
    is_finished: bool  # or it was cut off


class AnswerReader:
    """It learns from the template how reasoning is marked. `<think>` takes the place of special tokens."""

    def __init__(self, template: Template, stops: Collection[int]) -> None:
        self._template, self._tokenizer, self._stops = template, template.tokenizer, stops
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        others = sorted({*special} - {_OPEN, _CLOSE}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, others)) or "(?!)")
        (asks, plain), (asks_to_think, reasoned) = self._probe({}), self._probe({REASONING: _THOUGHT})
        opener, has_thought, closer = reasoned.partition(_THOUGHT)
        opener = opener.strip() or asks_to_think.removeprefix(asks.rstrip())  # it may be a part of the prompt
        marks = {plain: ""} | ({closer: _CLOSE, opener: _OPEN} if has_thought else {})
        found = {own.strip(): usual for own, usual in marks.items() if self._special.search(own)}
        self._marks = dict(sorted(found.items(), key=lambda pair: -len(pair[0])))

    def _probe(self, reasoning: dict[str, str]) -> tuple[str, str]:
        """The prompt of such an answer, and what the model writes before the answer's text."""
        asked = Conversation(
            [{"role": "user", "content": "Q"}, {"role": "assistant", "content": _ANSWER, **reasoning}], []
        )
        with suppress(BadRow):
            prompt, written = map(
                self._tokenizer.decode, (self._template.trained_prompt_ids(asked), self._template.answer_ids(asked))
            )
            return prompt, written.partition(_ANSWER)[0]
        return "", ""

    def _decoded(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in ids if token not in self._stops]))

    def _plain(self, text: str, label: str = "") -> str:
        for own, usual in self._marks.items():
            text = (text.lstrip() if text.lstrip().startswith(own) else text).replace(own, usual)
        return self._special.sub(lambda found: found[0] * (found[0] in label), text)

    def text(self, ids: Sequence[int], label: str = "") -> str:
        """Without special tokens, other than those that the right answer has."""
        return self._plain(self._decoded(ids), label)

    def is_settled(self, ids: Sequence[int]) -> bool:
        """Whether more tokens can only add to their text, which they need not inside a character or a mark."""
        text = self._decoded(ids)
        begun = (own[:length] for own in self._marks for length in range(1, len(own)))
        return not (text.endswith(("\ufffd", *begun)) or text.isspace())

    def final_answer(self, prompt: Ids, ids: Sequence[int], label: str = "") -> str:
        """What follows the reasoning, and so nothing if that has not ended."""
        is_open = self._plain(self._decoded(prompt[-_PROMPT_END:].tolist())).rstrip().endswith(_OPEN)
        _, closed, answer = (_OPEN * is_open + self.text(ids, label)).rpartition(_CLOSE)
        return "" if answer.lstrip().startswith(_OPEN) else answer.lstrip() if closed else answer

    def read(self, question: Question, ids: Sequence[int]) -> Prediction:
        last, calls, expected = question.conversation.messages[-1], None, None
        label = last["content"] if last["role"] != DOCUMENT and last["content"].strip() else None
        if "tool_calls" in last:
            label = self.text(self._template.answer_ids(question.conversation)).strip()
            calls = ExpectedCalls(self._template, question.conversation).judge(self._tokenizer.decode(ids))
        elif label:
            expected = label.rpartition(_CLOSE)[2]
        text, answer = self.text(ids, expected or ""), self.final_answer(question.prompt, ids, expected or "")
        prompt = decoded(self._tokenizer, question.prompt, question.images, lambda _: IMAGE_TAG)
        record: dict[str, Any] = {"prompt": prompt, "predict": text, "label": label}
        record |= {"images": [image.name for image in question.images]} if question.images else {}
        return Prediction(question, record, answer, expected, calls, ids[-1] in self._stops)
