"""The training and evaluation rows of a run, as tokens, with a count of everything that was cut or dropped."""

import hashlib
import json
import math
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.console import warn
from shardtune.data.cache import cached_tokens
from shardtune.data.cache_folder import cache_folder
from shardtune.data.layouts.images import UNMATCHED
from shardtune.data.layouts.messages import MARKED
from shardtune.data.mixing import describe_shares, mixed, mixed_stream, shares
from shardtune.data.row_format import UNCUT, RowFormat
from shardtune.data.sources.source import Source, find_sources
from shardtune.data.stream import Cursor, RowStream
from shardtune.data.table import COPY, Example, Rows, Tally
from shardtune.errors import UserError, counted, some_of
from shardtune.options.data import DataOptions


@dataclass(frozen=True)
class Examples:
    """With `stream`, `train` has only the first rows, and `tally` only those for evaluation."""

    train: Rows
    evaluation: Rows
    row_format: RowFormat[Any]
    tally: Tally
    stream: RowStream | None = None
    unsplit: Rows | None = None  # with `val_size` and no stream: all rows, and which of them are held out
    held: NDArray[np.bool_] | None = None
    mix: Callable[[Rows], Rows] = lambda rows: rows  # applied to those that are not
    drops_copies: bool = True  # of held-out rows
    copies: int = 0  # that were dropped, outside a stream

    @property
    def form(self) -> RowFormat[Any]:
        """The name under which copies of the first release's tools read it."""
        return self.row_format

    @property
    def processor(self) -> Any:
        """That of the images, if any row has one. Of a stream, the first rows of each set decide."""
        has_images = self.train.has_images or self.evaluation.has_images or (self.stream and self.stream.has_images)
        return self.row_format.image_reader.processor if has_images else None

    def holding_out(self, held: NDArray[np.bool_]) -> "Examples":
        assert self.unsplit is not None
        digests = self.unsplit.digests
        is_copy = ~held & np.isin(digests, digests[held]) & self.drops_copies
        if is_copy.sum() == (~held).sum():  # then there are no rows to tell the held-out ones from
            warn("Every training row is a copy of one that val_size holds out, so the evaluation is of trained rows.")
            is_copy[:] = False
        train, evaluation = self.mix(self.unsplit.where(~held & ~is_copy)), self.unsplit.where(held)
        return replace(self, train=train, evaluation=evaluation, held=held, copies=int(is_copy.sum()))

    def keeping_copies(self) -> "Examples":
        """For a run that began with them."""
        kept = replace(self, drops_copies=False, stream=self.stream and self.stream.keeping_copies())
        return kept.holding_out(self.held) if self.copies and self.held is not None else kept

    @property
    def losses(self) -> Tally:
        dropped = self.tally.dropped + Counter({COPY: self.copies})
        return replace(self.tally, kept=self.tally.kept - self.copies, dropped=dropped)

    @property
    def to_train(self) -> Rows | RowStream:
        return self.stream or self.train

    def steps_per_epoch(self, batch_size: int) -> int | None:
        return None if self.stream else math.ceil(len(self.train) / batch_size)

    def declared_classes(self) -> list[list[str]]:
        """Each different list of classes that the training files declare for their labels."""
        texts = (text for table, _ in self.train.parts for text in table.counts("classes"))
        return [*map(json.loads, dict.fromkeys(texts))]

    def labels(self) -> list[str]:
        """Those that decide a classifier's head."""
        return [] if self.row_format.trains_tokens else sorted(self.classes(self.train))

    def classes(self, rows: Rows) -> Counter[str]:
        """How many of these rows each has."""
        counts = Counter[str]()
        for label, count in rows.counts("label").items():
            counts.update(dict.fromkeys(self.row_format.classes_in(label), count))
        return counts

    def first_of(self, rows: Rows, classes: Collection[str]) -> tuple[Example, str]:
        """The first row that has one of these, and which."""
        each = ((row, name) for row in rows for name in self.row_format.classes_in(str(row.label)))
        return next((row, name) for row, name in each if name in classes)

    def with_ids_from(self, lowest: int) -> Iterator[Example]:
        yield from self.train.with_ids_from(lowest)
        yield from self.evaluation.with_ids_from(lowest)

    @property
    def trains_on_images(self) -> bool:
        return self.stream.has_images if self.stream else self.train.has_images

    def summary(self, cursor: dict[str, Any] | None = None) -> dict[str, Any]:
        """For a stream, of what has been read up to the cursor."""
        own, read = self.losses, Cursor.of(cursor).tally
        return {
            "rows_kept": own.kept + read.kept,
            "rows_dropped": (own.dropped + read.dropped).total(),
            "rows_dropped_by_reason": dict(own.dropped + read.dropped),
            "rows_truncated": own.truncated + read.truncated,
            "rows_in_fallback_form": own.fell_back + read.fell_back,
            "rows_by_remark": dict(own.remarks + read.remarks),
            "reasoning_tokens_left_out": own.reasoning_left_out + read.reasoning_left_out,
            "train_rows": read.kept if self.stream else len(self.train),
            "eval_rows": len(self.evaluation),
            **({"rows_with_images": self.train.count_with_images} if self.processor and not self.stream else {}),
        } | (
            {"sources": shares(self.train, self.row_format.trains_tokens)}
            if self.train.parts[1:] and not self.stream
            else {}
        )

    def describe(self) -> str:
        length = self.train.cut.length if self.train.cut else UNCUT
        tokens = f"{self.train.token_counts(length).sum():,} tokens"
        if self.row_format.trains_tokens:
            tokens += f", {self.train.trained_counts([length])[0].sum():,} of them trained"
        train = "a stream" if self.stream else f"{len(self.train):,} training rows ({tokens})"
        first = f"Data: {train} and {len(self.evaluation):,} for evaluation. {self.row_format.describe()}"
        mixture = describe_shares(self.train, self.row_format.trains_tokens, bool(self.stream))
        images = [] if self.stream else describe_images(self.train)
        return "\n".join([first, *self.describe_sources(), *images, *mixture, *describe_losses(self.losses)])

    def describe_sources(self) -> list[str]:
        sources = [table.source for table, _ in (*self.train.parts, *self.evaluation.parts)]
        lines = (
            line for source in (*(self.stream.sources if self.stream else ()), *sources) for line in source.describe()
        )
        return [*dict.fromkeys(lines)]

    def fingerprint(self) -> str:
        """Ranks that agree on it have the same rows. It does not last from one release to the next."""
        digest = hashlib.sha256()
        for rows in (self.train, self.evaluation):
            for table, numbers in rows.parts:
                digest.update(table.key.encode() + numbers.tobytes() + table.lengths.tobytes())
            digest.update(rows.digests.tobytes() if rows.has_images else b"")
        for source in self.stream.sources if self.stream else ():
            digest.update(repr([file.size for file in source.files]).encode() + self.row_format.digest.encode())
        return digest.hexdigest()


def describe_images(rows: Rows) -> list[str]:
    count, tokens, keys = 0, array("q"), array("q")
    for images in rows.images():
        count += 1
        own = {image.key: image.features for image in images}  # a pair has each twice
        tokens.extend(own.values())
        keys.extend(own)
    if not count:
        return []
    each = f"{min(tokens):,} to " * (min(tokens) < max(tokens)) + f"{max(tokens):,}"
    return [
        f"  Images: {len(keys):,} in {counted(count, 'row')}, of which {len(np.unique(keys)):,} differ. "
        f"Each takes {each} tokens."
    ]


def describe_losses(tally: Tally) -> list[str]:
    lines = [f"  {count:,} dropped: {reason}." for reason, count in tally.dropped.items()]
    if tally.first_bad_row:
        lines.append(f"  The first bad row: {tally.first_bad_row}")
    if tally.truncated:
        lines.append(f"  {tally.truncated:,} cut at cutoff_len.")
    if tally.fell_back:
        lines.append(
            f"  {tally.fell_back:,} have their tools or system message written as plain text, "
            "since the template has no form for them."
        )
    if tally.reasoning_left_out:
        lines.append(
            f"  {tally.reasoning_left_out:,} tokens of reasoning are left out, since the template drops that of "
            "earlier turns. --train_per_turn true trains them."
        )
    lines += [f"  {count:,} {remark}." for remark, count in tally.remarks.items()]
    if tally.unused:
        lines.append(f"  Fields that are not read: {some_of(map(repr, tally.unused))}.")
    return lines


def load_examples(options: DataOptions, row_format: RowFormat[Any], seed: int, for_a_tool: bool = False) -> Examples:
    """Needs no other rank, and is best called before they join: building the cache can take long.

    A tool always shows its progress, and gets all the rows even of a stream.
    """
    cache = cache_folder(options.data_cache_dir)
    sources = find_sources(options, row_format, cache)
    stream = RowStream(sources, row_format, options, seed) if options.streaming and not for_a_tool else None
    reader = _Reader(row_format, options, seed, cache, for_a_tool, stream.held_out_tally if stream else Tally())
    train = stream.opening if stream else reader.rows(sources, options.max_samples)
    data = Examples(train, Rows([], train.cut), row_format, reader.tally, stream)
    data = data if stream else replace(data, mix=partial(mixed, options=options, seed=seed))
    if options.eval_dataset:
        evaluation = reader.rows(find_sources(options, row_format, cache, for_evaluation=True), None)
        data = replace(data, train=data.mix(train), evaluation=evaluation)
    elif stream:
        data = replace(data, evaluation=stream.held_out)
    elif options.val_size:
        held = _first_of_a_stream(train, options) if options.streaming else _held_out(train, options.val_size, seed)
        data = replace(data, unsplit=train).holding_out(held)
    else:
        data = replace(data, train=data.mix(train), evaluation=train.where(np.zeros(len(train), bool)))
    if data.processor and not row_format.image_reader.expects_images:
        row_format.image_reader.expects_images = True
        if _may_have_stray_marks(train) or _may_have_stray_marks(data.evaluation):  # they are bad rows, after all
            return load_examples(options, row_format, seed, for_a_tool)
    if row_format.image_reader and not data.processor and _has_remark(train, UNMATCHED):
        warn("Rows have <image> in their text, and none has an image. If they should, give --columns images=FIELD.")
    if options.val_size and not data.evaluation:
        raise UserError(f"val_size {options.val_size:g} holds out no row that has something to train.")
    if options.train_on_prompt and _has_remark(data.train, MARKED):
        warn("train_on_prompt trains every token, also those that the data marks not to be trained.")
    return data


def _has_remark(rows: Rows, remark: str) -> bool:
    return any(remark in remarks for remarks in rows.counts("remarks"))


def _may_have_stray_marks(rows: Rows) -> bool:
    return _has_remark(rows, UNMATCHED) or bool(rows.counts("special"))


def _first_of_a_stream(rows: Rows, options: DataOptions) -> NDArray[np.bool_]:
    """For a tool, the rows that a stream would hold out."""
    records = [Rows([(table, np.arange(len(table)))], None).records() for table, _ in rows.parts]
    read = mixed_stream([partial(iter, range(1, own[-1] + 2)) for own in records], options)
    counts = Counter(number for number, _ in islice(read, int(options.val_size)))
    return np.concatenate(
        [own[kept] < counts[n] for n, (own, (_, kept)) in enumerate(zip(records, rows.parts, strict=True))]
    )


@dataclass
class _Reader:
    row_format: RowFormat[Any]
    options: DataOptions
    seed: int
    cache: Path
    show_progress: bool
    tally: Tally

    def rows(self, sources: Sequence[Source], most: int | None) -> Rows:
        cut, parts = self.row_format.cut, []
        for source in sources:
            table = cached_tokens(source, self.row_format, self.options, self.cache, self.show_progress)
            if not self.options.skip_bad_rows:
                table.refuse_bad_rows()
            before = self.tally.dropped.copy()
            kept = table.keep(cut, self.tally)
            if not len(kept):
                raise UserError(table.why_empty(self.tally.dropped - before, self.options.cutoff_len))
            if absent := table.absent_column():
                raise UserError(f"No row of {source.name} has the field {absent!r}, which `columns` names.")
            if source.num_samples:  # every row is taken once before any is taken again
                records = np.split(kept, np.flatnonzero(np.diff(Rows([(table, kept)], cut).records())) + 1)
                drawn = np.resize(np.random.RandomState(self.seed).permutation(len(records)), source.num_samples)
                kept = np.concatenate([records[number] for number in drawn[:most]])
            table.count_kept(kept, cut, self.tally)
            parts.append((table, kept))
        return Rows(parts, cut)


def _held_out(rows: Rows, val_size: float, seed: int) -> NDArray[np.bool_]:
    """A document's rows stay together."""
    records = rows.records()
    total = int(records[-1]) + 1
    count = int(val_size) if val_size >= 1 else math.ceil(round(val_size * total, 9))
    if count >= total:
        raise UserError(f"val_size {val_size:g} holds out {count} of {total} rows, and leaves none to train on.")
    return np.isin(records, np.random.RandomState(seed).permutation(total)[:count])
