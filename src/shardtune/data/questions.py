"""The prompts to generate answers for: those of a run's evaluation rows, or all rows of some files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import PurePath
from typing import Any

from shardtune.console import warn
from shardtune.data.chat.messages import DOCUMENT, Conversation, trained_turns
from shardtune.data.chat.prompting import Prompter
from shardtune.data.chat.reasoning import thoughts_in
from shardtune.data.formats.chat_format import ChatFormat
from shardtune.data.formats.preferences import Preferences
from shardtune.data.layouts.conversations import Record, to_conversation
from shardtune.data.layouts.layout import Layout
from shardtune.data.layouts.pairs import PAIR_FIELDS
from shardtune.data.records import BadRow, Place
from shardtune.data.sources.source import Source
from shardtune.data.table import Rows
from shardtune.data.tokens import Ids
from shardtune.errors import UserError, counted
from shardtune.packing.images import Images

_SAMPLED_ROWS = 50


@dataclass(frozen=True)
class Prompted:
    prompt: Ids
    images: Images = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Question(Prompted):
    conversation: Conversation  # up to the expected answer, which is empty if the row has none
    place: Place
    part: int  # the number of its data set
    is_last: bool = True  # or it is a tool call earlier in the row, and counts only for the metrics of calls


def set_names(sources: Sequence[Source]) -> list[str]:
    """For the metrics' names. Sets whose files have the same name are told apart by their position."""
    stems = [PurePath(source.name).stem for source in sources]
    counts = Counter(stems)
    # eval_swa_ begins the metrics of the averaged weights.
    is_clear = [counts[stem] == 1 and not f"{stem}_".startswith("swa_") for stem in stems]
    return [stem if is_clear[number] else f"{number + 1}_{stem}" for number, stem in enumerate(stems)]


def _of_a_row(conversation: Conversation, prompter: Prompter, place: Place, part: int) -> list[Question]:
    messages = conversation.messages
    *earlier, last = trained_turns(conversation, False) or [len(messages) - 1]
    turns = [*(turn for turn in earlier if "tool_calls" in messages[turn]), last]
    so_far = [replace(conversation, messages=messages[: turn + 1]) for turn in turns]
    images_in = prompter.template.images_in
    return [Question(prompter.ids(one), one, place, part, one is so_far[-1], images=images_in(one)) for one in so_far]


def answers_reason(source: Source, row_format: ChatFormat[Any]) -> bool:
    """Whether most of its first rows end in an answer with reasoning."""
    found = []
    for _, record in islice(source.records(), _SAMPLED_ROWS):
        with suppress(BadRow):
            found.append(
                bool(thoughts_in(row_format.conversation(row_format.read(record, source.layout)).messages[-1]))
            )
    return 2 * sum(found) > len(found)


def questions_of_rows(rows: Rows, row_format: ChatFormat[Any], prompter: Prompter) -> list[Question]:
    """Their records are read again, since a row's tokens may be cut, and do not show where a prompt ends."""
    found = []
    for part, (table, numbers) in enumerate(rows.parts):
        wanted, records = {table.place(number) for number in numbers}, table.source.records()
        while wanted:
            place, record = next(records)
            if place in wanted:
                wanted.remove(place)
                conversation = row_format.conversation(row_format.read(record, table.source.layouts[place.file]))
                if conversation.messages[0]["role"] != DOCUMENT:
                    found += _of_a_row(conversation, prompter, place, part)
    if not found:
        raise UserError("predict_with_generate needs prompts and answers, and the evaluation rows are plain texts.")
    return found


def questions_of_sources(
    sources: Sequence[Source], pairs: Preferences, prompter: Prompter, skips_bad_rows: bool
) -> Iterator[Question]:
    """A row needs no answer, and none is cut or dropped. A pair's is the chosen one."""

    def read(record: Any, layout: Layout) -> Conversation:
        if {"chosen", "rejected"} <= Record(record, layout, PAIR_FIELDS).names.keys():
            with suppress(BadRow):
                return pairs.conversation(pairs.read(record, layout))
        return to_conversation(record, layout, needs_answer=False)

    def has_images(source: Source, record: Any) -> bool:
        with suppress(BadRow):
            return bool(read(record, source.layout).images)
        return False

    if (reader := prompter.template.images) and not reader.expects_images:
        reader.expects_images = any(has_images(one, record) for one in sources for _, record in one.records())
    skipped = []
    for part, source in enumerate(sources):
        for place, record in source.records():
            try:
                yield from _of_a_row(read(record, source.layouts[place.file]), prompter, place, part)
            except BadRow as error:
                if not skips_bad_rows:
                    raise UserError(f"{place}: {error}.\nWith --skip_bad_rows true, such rows are skipped.") from None
                skipped.append(f"{place}: {error}")
    if skipped:
        warn(f"Skipped {counted(len(skipped), 'bad row')}, which get no prediction. The first is {skipped[0]}.")
