"""The training and evaluation rows of a run, as tokens, with a count of everything that was cut or dropped."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.data.cache import cache_folder, cached_tokens
from shardtune.data.row_format import UNCUT, RowFormat
from shardtune.data.sources.source import Source, find_sources
from shardtune.data.stream import Cursor, RowStream
from shardtune.data.table import Example, Rows, Tally
from shardtune.errors import UserError, some_of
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

    @property
    def form(self) -> RowFormat[Any]:
        """The name under which copies of the first release's tools read it."""
        return self.row_format

    def holding_out(self, held: NDArray[np.bool_]) -> "Examples":
        assert self.unsplit is not None
        return replace(self, train=self.unsplit.where(~held), evaluation=self.unsplit.where(held), held=held)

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
        return [] if self.row_format.trains_tokens else sorted(self.train.counts("label"))

    def with_ids_from(self, lowest: int) -> Iterator[Example]:
        yield from self.train.with_ids_from(lowest)
        yield from self.evaluation.with_ids_from(lowest)

    def summary(self, cursor: dict[str, Any] | None = None) -> dict[str, Any]:
        """For a stream, of what has been read up to the cursor."""
        own, read = self.tally, Cursor.of(cursor).tally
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
        }

    def describe(self) -> str:
        length = self.train.cut.length if self.train.cut else UNCUT
        tokens = f"{self.train.token_counts(length).sum():,} tokens"
        if self.row_format.trains_tokens:
            tokens += f", {self.train.trained_counts([length])[0].sum():,} of them trained"
        train = "a stream" if self.stream else f"{len(self.train):,} training rows ({tokens})"
        first = f"Data: {train} and {len(self.evaluation):,} for evaluation. {self.row_format.describe()}"
        return "\n".join([first, *self.describe_sources(), *describe_losses(self.tally)])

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
        for source in self.stream.sources if self.stream else ():
            digest.update(repr([file.size for file in source.files]).encode() + self.row_format.digest.encode())
        return digest.hexdigest()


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
    cache = cache_folder(options)
    sources = find_sources(options, row_format, cache)
    stream = RowStream(sources, row_format, options, seed) if options.streaming and not for_a_tool else None
    reader = _Reader(row_format, options, seed, cache, for_a_tool, stream.held_out_tally if stream else Tally())
    train = stream.opening if stream else reader.rows(sources, options.max_samples)
    unsplit = held = None
    if options.eval_dataset:
        evaluation = reader.rows(find_sources(options, row_format, cache, for_evaluation=True), None)
    elif stream:
        evaluation = stream.held_out
    elif options.streaming:
        records = Rows([(table, np.arange(len(table))) for table, _ in train.parts], None).records()
        before = np.cumsum([0, *(len(table) for table, _ in train.parts)])
        kept = np.concatenate([start + rows for start, (_, rows) in zip(before, train.parts, strict=False)])
        held = records[kept] < options.val_size
        train, evaluation = train.where(~held), train.where(held)
    else:
        unsplit, held = train, _held_out(train, options.val_size, seed)
        train, evaluation = train.where(~held), train.where(held)
    if options.val_size and not evaluation:
        raise UserError(f"val_size {options.val_size:g} holds out no row that has something to train.")
    return Examples(train, evaluation, row_format, reader.tally, stream, unsplit, held if options.val_size else None)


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
                reasons = ", ".join(f"{n} dropped ({reason})" for reason, n in (self.tally.dropped - before).items())
                text = f"No row is left of {source.name}: {reasons or 'it is empty'}. {table.first_bad_row() or ''}"
                raise UserError(text.strip())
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
