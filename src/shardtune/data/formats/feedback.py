"""The row format of KTO: a conversation whose last answer is labelled good or bad."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardtune.data.chat.messages import DOCUMENT, WEIGHT, Conversation, last_round
from shardtune.data.formats.chat_format import ChatFormat
from shardtune.data.images.sources import ImageSource
from shardtune.data.layouts.conversations import to_conversation
from shardtune.data.layouts.fields import as_text
from shardtune.data.layouts.layout import FIELDS, Layout, field_names, row_fields
from shardtune.data.layouts.pairs import PAIR_FIELDS, to_pair
from shardtune.data.records import BadRow, ClassNumber
from shardtune.data.row_format import Encoded, Reading
from shardtune.errors import some_of
from shardtune.options.data import DataOptions
from shardtune.options.losses import FeedbackOptions

GOOD, BAD = "good", "bad"
_LABEL = {"label": ("label", "kto_tag")}
_SPELLINGS = dict.fromkeys((GOOD, "true", "yes", "1", "1.0", "desirable", "positive", "chosen"), GOOD)
_SPELLINGS |= dict.fromkeys((BAD, "false", "no", "0", "0.0", "-1", "-1.0", "undesirable", "negative", "rejected"), BAD)
_BALANCED = 1, 4 / 3  # the good rows' weight in all, over the bad rows': equation 8 of Ethayarajh et al., 2024
_FAR = 1.5  # times beyond that


@dataclass(frozen=True)
class Judged(Reading):
    answers: tuple[tuple[Conversation, str], ...]  # with their labels. A preference pair has two.

    def texts(self) -> Iterator[str]:
        return (text for conversation, _ in self.answers for text in conversation.texts())

    def image_sources(self) -> list[ImageSource]:
        return [source for conversation, _ in self.answers for source in conversation.image_sources()]

    @property
    def why_dropped(self) -> str | None:
        return next(filter(None, (conversation.why_dropped for conversation, _ in self.answers)), None)


def _verdict(value: Any, field: str) -> str:
    names = dict(enumerate(value.classes)) if isinstance(value, ClassNumber) else None
    text = as_text(value, field) if names is None else names.get(value, "")
    if text.strip().lower() not in _SPELLINGS:
        raise BadRow(f"field {field!r} is {text[:40]!r}, and should be true for a good answer or false for a bad one")
    return _SPELLINGS[text.strip().lower()]


def _as_labelled(conversation: Conversation) -> Conversation:
    """The label is for the answer to the last question, so earlier answers are only context."""
    messages = conversation.messages
    if messages[0]["role"] == DOCUMENT:
        raise BadRow("it has no prompt. Name the fields with --columns prompt=...,response=...")
    last = len(messages) - len(last_round(messages))
    return replace(conversation, messages=[message | {WEIGHT: 0} for message in messages[:last]] + messages[last:])


class Feedback(ChatFormat[Judged]):
    candidates = FIELDS | PAIR_FIELDS | _LABEL

    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        super().__init__(tokenizer, options)
        self._cutoff = options.cutoff_len

    @property
    def digest(self) -> str:
        return f"feedback {self._template.digest} {self._cutoff}"

    def describe(self) -> str:
        return f"Each row is good or bad. {self._describe_template()}"

    def read(self, record: Any, layout: Layout) -> Judged:
        fields, columns = row_fields(record, layout, takes_images=True), dict(layout.columns)
        named = {"label": columns.pop("label")} if "label" in columns else {}
        label = field_names(fields, named, _LABEL).get("label")
        rest = {key: value for key, value in record.items() if str(key).strip().lower() != label}
        layout, found = replace(layout, columns=columns, candidates=FIELDS), Reading()
        if label and fields[label] is not None:
            found = to_conversation(rest, layout)
            answers = [(_as_labelled(found), _verdict(fields[label], label))]
        elif "rejected" in field_names(fields, columns, PAIR_FIELDS):
            found = to_pair(rest, layout)
            answers = [*zip(map(_as_labelled, found.sides), (GOOD, BAD), strict=True)]
        else:
            raise BadRow(f"none of the fields {some_of(record)} has its label. Name it with --columns label=...")
        notes = {"layout": found.layout, "fields": (*fields,), "unused": found.unused, "remarks": found.remarks}
        return self._with_unread_settings(Judged((*answers,), **notes))  # type: ignore[arg-type]

    def conversation(self, reading: Judged) -> Conversation:
        return reading.answers[0][0]

    def encode(self, readings: Sequence[Judged]) -> list[list[Encoded] | BadRow]:
        encoded = iter(self._template.encode_many([one for row in readings for one, _ in row.answers], False))
        rows: list[list[Encoded] | BadRow] = []
        for reading in readings:
            own = [(next(encoded), label) for _, label in reading.answers]
            fault = next((row for row, _ in own if isinstance(row, BadRow)), None)
            rows.append(fault or [self._cut(row, label) for row, label in own if isinstance(row, Encoded)])
        return rows

    def _cut(self, row: Encoded, label: str) -> Encoded:
        (kept := row.cut_at(self._cutoff)).trained[:1] = False
        if not kept.trained.any():
            reason = "no trained token within cutoff_len" if row.trained.any() else "no trained turn"
            return Encoded.dropped(row.why_dropped or reason, len(row.ids))
        return replace(kept, label=label, is_cut=len(row.ids) > self._cutoff)


def imbalance(labels: Counter[str], options: FeedbackOptions) -> str | None:
    """A warning, if one label far outweighs the other."""
    good, bad = labels[GOOD], labels[BAD]
    if not (good and bad):
        return f"Every training row is {GOOD if good else BAD}. KTO learns little from one label: check the data."
    of_good, of_bad = good * options.kto_chosen_weight, bad * options.kto_rejected_weight
    if _BALANCED[0] / _FAR * of_bad <= of_good <= _BALANCED[1] * _FAR * of_bad:
        return None
    chosen, rejected = max(bad / good, 1), max(good / bad, 1)
    return (
        f"The labels are far out of balance: {good:,} good rows of weight {options.kto_chosen_weight:g}, and {bad:,} "
        f"bad ones of weight {options.kto_rejected_weight:g}. With --kto_chosen_weight {chosen:.3g} "
        f"--kto_rejected_weight {rejected:.3g} both would count alike."
    )
