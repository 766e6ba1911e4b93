"""A chat template in Jinja: rendering a conversation, and finding its trained turns in the text."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from functools import cache, cached_property
from typing import Any, NamedTuple

import jinja2
import numpy as np

from shardtune.data.chat.excerpts import find_spans
from shardtune.data.chat.fitting import Fitted, Fitter
from shardtune.data.chat.holes import Trained, find_holes
from shardtune.data.chat.messages import (
    HOLES,
    REASONING,
    WEIGHT,
    Conversation,
    image_mark,
    last_round,
    trained_turns,
)
from shardtune.data.chat.per_turn import TurnJoiner
from shardtune.data.chat.reasoning import (
    has_reasoning,
    in_tags,
    reasoning_key,
    thoughts_in,
    under_its_key,
    without_reasoning,
)
from shardtune.data.chat.templates import Template
from shardtune.data.chat.turns import TurnFinder
from shardtune.data.chat.with_images import as_parts, expanded
from shardtune.data.images.reader import ImageReader
from shardtune.data.images.sources import ImageSource
from shardtune.data.records import BadRow, whole_characters
from shardtune.data.row_format import Encoded
from shardtune.data.tokenizer import framed
from shardtune.data.tokens import Ids, located_tokens, token_ids
from shardtune.errors import UserError
from shardtune.packing.images import Images

_TEXT_LEFT_OUT = ("have text beside a tool call, which the template leaves out",)
# What `apply_chat_template` takes for itself, or gives to the template.
_NO_SETTING = re.compile(
    r"conversation|messages|tools|chat_template|tokenize|padding|truncation|max_length|tokenizer_kwargs"
    r"|add_generation_prompt|continue_final_message|return_\w+|\w+_token"
)


@cache
def _on_day(source: str, day: str) -> str:
    """The template with that day's text for each call of `strftime_now`. Transformers lets no function be passed in."""
    moment = datetime.fromisoformat(day)
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(moment.strftime(call[2])), source)


class _Draft(NamedTuple):
    text: str
    trained: Trained
    fell_back: bool = False
    left_out: Sequence[str] = ()  # the reasoning of trained turns that is not in the text
    remarks: tuple[str, ...] = ()
    images: Images = ()


class ChatTemplate(Template):
    """A Jinja template. The ids are those of `apply_chat_template` on the whole conversation."""

    def __init__(
        self, tokenizer: Any, name: str, day: str | None, settings: Mapping[str, Any], images: ImageReader | None = None
    ) -> None:
        super().__init__(tokenizer, name, images)
        if not tokenizer.is_fast:
            raise UserError("Masking a chat template needs a tokenizer that reports offsets. Use --template default.")
        if "strftime_now" in str(tokenizer.chat_template):  # a run that passes midnight must keep its tokens
            self.date = day or date.today().isoformat()
        self._words = {*re.findall(r"\w+", str(tokenizer.chat_template))}
        self.settings = {name: value for name, value in settings.items() if self.reads(name)}
        self._keeps_reasoning = settings.get("enable_thinking") is not False
        self._joiner, self._fitter = TurnJoiner(tokenizer), Fitter(self._render)
        self._key: str | None = None  # of reasoning
        self._needs_parts = False
        if not self._renders_an_exchange():
            self._needs_parts = True
            self._needs_parts = self._renders_an_exchange()
        special = [token.content for token in tokenizer.added_tokens_decoder.values()]
        try:
            self._turns = TurnFinder(self._render, special, tokenizer.eos_token)
        except BadRow as error:
            raise UserError(f"The chat template ({name}) cannot render a plain conversation: {error}.") from None
        question, thinking = {"role": "user", "content": "Q"}, {"enable_thinking": True}
        self._key = reasoning_key(lambda answer: self._render(Conversation([question, answer], [], thinking)))

    def reads(self, variable: str) -> bool:
        return variable in self._words and not _NO_SETTING.fullmatch(variable)

    def _renders_an_exchange(self) -> bool:
        """Whether a question and an answer both come out."""
        messages = [{"role": role, "content": "qzx"} for role in ("user", "assistant")]
        with suppress(BadRow):
            return self._render(Conversation(messages, [])).count("qzx") > 1
        return False

    @cached_property
    def _shows_images(self) -> bool:
        with suppress(BadRow):
            asked = Conversation([{"role": "user", "content": image_mark(0)}], [], images=[ImageSource("")])
            return bool(self.images and self.images.processor.token in self._render(asked))
        return False

    def _render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        names, tools = {REASONING: self._key or REASONING}, conversation.tools or None
        messages = [
            {names.get(key, key): value for key, value in message.items() if key not in (WEIGHT, HOLES)}
            | {"content": as_parts(message["content"], bool(conversation.images), self._needs_parts)}
            for message in conversation.messages
        ]
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.date and _on_day(self.tokenizer.get_chat_template(None, tools), self.date),
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **self.settings | {name: value for name, value in conversation.settings.items() if self.reads(name)},
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadRow(f"the template fails with: {str(error).rstrip('.')}") from None
        return text

    def _thinks(self, conversation: Conversation) -> Any:
        """None where that is left to the answers."""
        settings = {**self.settings, **conversation.settings}
        return settings.get("enable_thinking") if self.reads("enable_thinking") else self._keeps_reasoning

    def with_one_prompt(self, sides: Sequence[Conversation]) -> Sequence[Conversation]:
        if self._thinks(sides[0]) is None and any(has_reasoning(last_round(side.messages)) for side in sides):
            return [replace(side, settings={**side.settings, "enable_thinking": True}) for side in sides]
        return sides

    def _fitted(self, conversation: Conversation, per_turn: bool = False) -> Fitted:
        """A model reasons only where its prompt asks it to, so reasoning turns thinking on, unless that is set."""
        messages, settings, remarks = conversation.messages, conversation.settings, tuple[str, ...]()
        if (thinks := self._thinks(conversation)) is None:
            if has_reasoning(messages if per_turn else last_round(messages)):
                settings = {**settings, "enable_thinking": True}
        elif not thinks and any(REASONING in under_its_key(message) for message in messages):
            messages = [*map(without_reasoning, messages)]
            remarks = ("have reasoning, which is left out since enable_thinking is false",)
        messages = [*map(under_its_key if self._key else in_tags, messages)]
        found = self._fitter.fit(Conversation(messages, conversation.tools, settings, conversation.images))
        return found._replace(remarks=found.remarks + remarks)

    def _located(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, Trained]:
        """The text, and where in it these turns are."""
        text = whole_characters(self._render(conversation))
        if any(thought not in text for thought in thoughts_in(conversation.messages[-1])):
            raise BadRow("the template drops the reasoning of the last answer. Give a --template that keeps it")
        spans = find_spans(self._turns, conversation, text, turns)
        holes = [hole for turn in turns for hole in find_holes(self._turns, conversation, text, turn)]
        if spans and (marker := self._turns.missing_end(conversation, text)) and spans[-1][1] >= len(text.rstrip()):
            text += marker
            spans[-1] = spans[-1][0], len(text)
        return text, Trained(spans, holes)

    def _draft(self, conversation: Conversation, last_turn_only: bool) -> _Draft:
        whole, fell_back, remarks = self._fitted(conversation)
        kept = self._fitter.as_rendered(whole)
        text, trained = self._located(kept, turns := trained_turns(kept, last_turn_only))
        thoughts = Counter(thought for turn in turns for thought in thoughts_in(kept.messages[turn]))
        written = "".join(text[start:end] for start, end in trained.spans) if thoughts else ""
        left_out = thoughts - Counter({thought: written.count(thought) for thought in thoughts})
        remarks += _TEXT_LEFT_OUT * (kept is not whole)
        return _Draft(
            *self._expanded(kept, text, trained), fell_back, [*left_out.elements()], remarks, self.images_in(kept)
        )

    def _expanded(self, conversation: Conversation, text: str, trained: Trained) -> tuple[str, Trained]:
        """From its rendering, which has one token for each image."""
        images = self.images_in(conversation)
        return expanded(text, trained, images, self.images) if images and self.images else (text, trained)

    def _opened(self, row: Encoded) -> Encoded:
        """A processor adds the tokenizer's BOS to a text that lacks it, as LLaVA's does."""
        bos = self._document_frame[0] if self.images and self.images.follows_the_processor else []
        if not bos or row.ids[0] == bos[0]:
            return row
        branches = [(start + 1, shared + 1) for start, shared in row.branches]
        return replace(row, ids=framed(row.ids, bos, []), trained=np.append(False, row.trained), branches=branches)

    def _finish(self, drafts: Sequence[_Draft]) -> list[Encoded]:
        finished = []
        for pieces, draft in zip(located_tokens(self.tokenizer, [draft.text for draft in drafts]), drafts, strict=True):
            ids, trained = map(
                np.concatenate, zip(*((one.ids, draft.trained.mask(one)) for one in pieces), strict=True)
            )
            lost = sum(map(len, token_ids(self.tokenizer, draft.left_out))) if draft.left_out else 0
            row = Encoded(ids, trained, draft.fell_back, remarks=draft.remarks, reasoning_left_out=lost)
            finished.append(self._opened(replace(row, images=draft.images) if draft.images else row))
        return finished

    def encode_per_turn(self, conversation: Conversation) -> Encoded | BadRow:
        if not trained_turns(conversation, False):
            return super().encode_per_turn(conversation)
        try:
            self.read_images([conversation])
            self.check_images(conversation)
            kept, fell_back, remarks = self._fitted(conversation, per_turn=True)
            loses_text = any(self._fitter.as_rendered(own).messages[-1] != own.messages[-1] for own in _through(kept))
            row = self._joiner.join(map(self._as_prompted, _through(kept)), fell_back)
            return self._opened(
                replace(row, remarks=remarks + _TEXT_LEFT_OUT * loses_text, images=self.images_in(kept))
            )
        except BadRow as error:
            return error

    def trained_prompt_ids(self, conversation: Conversation) -> Ids:
        (row,) = self._finish([_Draft(*self._as_prompted(self._fitted(conversation).conversation))])
        return row.ids[: row.trained.argmax()]

    def prompt_ids(self, conversation: Conversation) -> Ids:
        kept = self._fitted(conversation).conversation
        text = whole_characters(self._turns.prompt(kept, len(kept.messages) - 1)[1])
        (ids,) = token_ids(self.tokenizer, [self._expanded(kept, text, Trained([]))[0]])
        return self._opened(Encoded(ids, np.zeros(len(ids), bool))).ids

    def _as_prompted(self, conversation: Conversation) -> tuple[str, Trained]:
        """The last message after the history as its prompt has it, and where it is."""
        *earlier, _ = conversation.messages
        conversation = replace(conversation, messages=[*earlier, self._fitter.as_rendered(conversation).messages[-1]])
        text, trained = self._located(conversation, [len(earlier)])
        history, end = self._turns.as_prompted(conversation, text)
        return self._expanded(conversation, history + text[end:], trained.shifted(len(history) - end))


def _through(conversation: Conversation) -> Iterator[Conversation]:
    """Up to each trained turn."""
    for turn in trained_turns(conversation, False):
        yield replace(conversation, messages=conversation.messages[: turn + 1])
