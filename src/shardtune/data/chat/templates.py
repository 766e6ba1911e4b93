"""From a conversation to token ids, and which of them are trained."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shardtune.data.chat.holes import outside_holes
from shardtune.data.chat.messages import (
    DOCUMENT,
    HOLES,
    WEIGHT,
    Conversation,
)
from shardtune.data.chat.with_images import stray_mark
from shardtune.data.images.reader import ImageReader
from shardtune.data.records import BadRow, whole_characters
from shardtune.data.row_format import Encoded
from shardtune.data.tokenizer import document_frame, framed, tokenizer_digest
from shardtune.data.tokens import Ids, token_ids
from shardtune.packing.images import Images


class Template(ABC):
    """A row is drafted on its own, and the drafts of a batch are then tokenised together."""

    date: str | None = None  # the day that the template prints, if it prints one
    _keeps_reasoning = True  # where it has no switch for thinking

    def __init__(self, tokenizer: Any, name: str, images: ImageReader | None = None) -> None:
        """A model that takes no images has no reader."""
        self.tokenizer, self.name, self.images = tokenizer, name, images
        self.settings: dict[str, Any] = {}  # its variables in this run. A row's own come first.

    def reads(self, variable: str) -> bool:
        return False

    @property
    def digest(self) -> str:
        return f"{self._digest_for_text} {self.images and self.images.digest}"

    @cached_property
    def _digest_for_text(self) -> str:
        settings = json.dumps(self.settings, sort_keys=True)
        return f"{tokenizer_digest(self.tokenizer)} {self.date} {settings} {self._keeps_reasoning}"

    @cached_property
    def _shows_images(self) -> bool:
        return False

    def read_images(self, conversations: Sequence[Conversation]) -> None:
        """Ahead of `check_images` and `images_in` for these."""
        if self.images and any(one.images for one in conversations) and self._shows_images:
            self.images.read_ahead(source for one in conversations for source in one.image_sources())

    def check_images(self, conversation: Conversation) -> None:
        """Raises `BadRow` unless each of its images can be shown, and each mark has one."""
        if conversation.images and not self.images:
            raise BadRow("it has images, and the model takes only text. Choose a vision-language model")
        if conversation.images and not self._shows_images:
            raise BadRow(
                f"the chat template ({self.name}) has no place for images. Give a --template that has, such as the "
                "instruct model's"
            )
        reader = self.images
        is_checked = reader and (conversation.images or reader.expects_images)
        if reader and is_checked and (mark := stray_mark(conversation, reader.placeholder)):
            raise BadRow(f"its text holds {mark}, and it has no image for that. See docs/images.md#rows")
        self.images_in(conversation)

    def images_in(self, conversation: Conversation) -> Images:
        return (*map(self.images.read, conversation.image_sources()),) if self.images else ()

    @cached_property
    def prints_names(self) -> bool:
        """Of the speakers."""
        plain = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
        named = [message | {"name": "N"} for message in plain]
        rows = self.encode_many([Conversation(plain, []), Conversation(named, [])], False)
        return len({row.ids.tobytes() for row in rows if isinstance(row, Encoded)}) > 1

    def with_one_prompt(self, sides: Sequence[Conversation]) -> Sequence[Conversation]:
        """Different answers to one prompt, with settings that keep it the same for all."""
        return sides

    @abstractmethod
    def _draft(self, conversation: Conversation, last_turn_only: bool) -> Any:
        """May raise `BadRow`."""

    @abstractmethod
    def _finish(self, drafts: Sequence[Any]) -> list[Encoded]: ...

    def encode_many(self, conversations: Sequence[Conversation], last_turn_only: bool) -> list[Encoded | BadRow]:
        done: dict[int, Encoded | BadRow] = {}
        drafts, documents, masks = {}, {}, {}
        self.read_images(conversations)
        for index, conversation in enumerate(conversations):
            try:
                if (first := conversation.messages[0])["role"] == DOCUMENT:
                    text = whole_characters(first["content"])
                    masks[index] = outside_holes(self.tokenizer, first) if HOLES in first else first.get(WEIGHT, 1)
                    documents[index] = text
                else:
                    self.check_images(conversation)
                    drafts[index] = self._draft(conversation, last_turn_only)
            except BadRow as error:
                done[index] = error
        done.update(zip(drafts, self._finish([*drafts.values()]), strict=True))
        for index, ids in zip(documents, token_ids(self.tokenizer, [*documents.values()]), strict=True):
            done[index] = self._document(ids, masks[index])
        return [done[index] for index in range(len(conversations))]

    def encode_per_turn(self, conversation: Conversation) -> Encoded | BadRow:
        """With each answer in the context that it has at inference. Here a later turn changes no earlier one."""
        return self.encode_many([conversation], False)[0]

    def _encoded(self, conversation: Conversation) -> Encoded:
        """With only its last message trained."""
        *earlier, last = conversation.messages
        (row,) = self.encode_many([replace(conversation, messages=[*earlier, last | {WEIGHT: 1, HOLES: []}])], True)
        if isinstance(row, BadRow):
            raise row
        return row

    def answer_ids(self, conversation: Conversation) -> list[int]:
        """What the model should generate for the last message. May raise `BadRow`."""
        row = self._encoded(conversation)
        ids: list[int] = row.ids[row.trained].tolist()
        return ids

    def trained_prompt_ids(self, conversation: Conversation) -> Ids:
        """What comes before the last message when that is trained. May raise `BadRow`."""
        row = self._encoded(conversation)
        return row.ids[: row.trained.argmax()]

    def prompt_ids(self, conversation: Conversation) -> Ids:
        """The template's own prompt for the last message. May raise `BadRow`."""
        return self.trained_prompt_ids(conversation)

    def opening_ids(self, document: str) -> Ids:
        """Of a text that is to be continued. May raise `BadRow`."""
        if not document.strip():
            raise BadRow("its text is empty")
        return framed(token_ids(self.tokenizer, [whole_characters(document)])[0], self._document_frame[0], [])

    @cached_property
    def _document_frame(self) -> tuple[list[int], list[int]]:
        return document_frame(self.tokenizer)

    def _document(self, ids: Ids, mask: Any) -> Encoded:
        """`mask` is one mark for all, or one for each token. The last holds for an added EOS too."""
        whole, own = framed(ids, *self._document_frame), np.broadcast_to(mask, ids.shape).astype(bool)
        before = len(framed(ids, self._document_frame[0], [])) - len(ids)
        return Encoded(whole, np.pad(own, (before, len(whole) - len(ids) - before), "edge" if len(ids) else "constant"))
