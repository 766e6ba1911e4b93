"""Reading batches of tokens: a row at a time for training, and a column at a time for the counts."""

import copy
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product, starmap
from typing import Any, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardtune.data.digests import Digests, branched_digest, seed_of, token_digests, with_images, with_text
from shardtune.data.encoding import SCHEMA
from shardtune.data.images.sources import changes
from shardtune.data.records import Place
from shardtune.data.row_format import UNCUT, Cut
from shardtune.data.sources.source import Source
from shardtune.errors import UserError
from shardtune.packing.images import Image, Images, between_images, outside_images, token_keys
from shardtune.packing.plan import StepOrder

COPY = "a copy of a held-out row"  # a reason to drop one
Numbers = NDArray[np.int64]
Branches = Sequence[tuple[int, int]]


def _pieces(branches: Branches, length: int) -> list[tuple[int, int, int]]:
    """Of each sequence in a row: where its own tokens start and end, and the position of the first."""
    edges = [(0, 0), *branches, (length, 0)]
    return [(start, end, shared) for (start, shared), (end, _) in pairwise(edges)]


def _longest(branches: Branches, length: int) -> int:
    return max(shared + end - start for start, end, shared in _pieces(branches, length))


def _positions(branches: Branches, length: int) -> Numbers:
    return np.concatenate([np.arange(shared, shared + end - start) for start, end, shared in _pieces(branches, length)])


@dataclass(frozen=True, slots=True)
class Example:
    """A row of tokens, as a recipe's objective gets it."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # whether each token is predicted, or under masking may be. Never a decoder's first.
    place: Place
    label: str | None = None
    types: NDArray[np.uint8] | None = None  # an encoder's token types, if any is not 0
    split: int = 0  # of a preference pair: where the rejected conversation starts
    fields: dict[str, Any] = field(default_factory=dict)  # the values of the task's `row_fields`
    # Under `train_per_turn`: where in `ids` each further sequence starts, and how many tokens of the one before it come
    # first. An objective never gets such a row, but its `sequences`.
    branches: tuple[tuple[int, int], ...] = ()
    images: Images = field(default=(), kw_only=True)  # in the order of their tokens

    @property
    def keys(self) -> NDArray[np.int64]:
        """Like `ids`, but they differ where the images do. Not of a row with branches."""
        return token_keys(self.ids, self.images)

    def sequences(self) -> list["Example"]:
        """Each with all its tokens. Those that it shares with an earlier one are trained there, and not again."""
        if not self.branches:
            return [self]
        found, ids = [], self.ids
        for start, end, shared in _pieces(self.branches, len(self.ids)):
            ids = np.concatenate([ids[:shared], self.ids[start:end]])
            trained = np.concatenate([np.zeros(shared, bool), self.trained[start:end]])
            length, images = between_images(ids, self.images)
            found.append(Example(ids[:length], trained[:length], self.place, fields=self.fields, images=images))
        return [sequence for sequence in found if sequence.trained.any()]

    @property
    def longest(self) -> int:
        return _longest(self.branches, len(self.ids))

    def sides(self) -> list["Example"]:
        """A pair's two conversations, or else the row itself."""
        if not self.split:
            return [self]
        first = len(between_images(self.ids, self.images, self.split)[1])
        parts = (slice(self.split), self.images[:first]), (slice(self.split, None), self.images[first:])
        return [
            Example(self.ids[part], self.trained[part], self.place, fields=self.fields, images=images)
            for part, images in parts
        ]


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    fell_back: int = 0
    first_bad_row: str | None = None
    unused: Counter[str] = field(default_factory=Counter)  # rows, by a field with a value that is not read
    remarks: Counter[str] = field(default_factory=Counter)
    reasoning_left_out: int = 0  # tokens


class TokenTable:
    """Every record of one source, kept or not."""

    def __init__(self, batches: Sequence[pa.RecordBatch], source: Source, key: str = "") -> None:
        self.source, self.key = source, key
        self._table = pa.Table.from_batches(batches, SCHEMA)
        self._starts = np.cumsum([0, *map(len, batches)])
        self._parts = [
            (b["ids"].offsets.to_numpy(), b["ids"].values.to_numpy(), b["trained"].values.to_numpy().view(bool))
            for b in batches
        ]
        self._places = [self.column(name) for name in ("file", "line", "row")]
        self.lengths = self._joined([np.diff(offsets) for offsets, _, _ in self._parts])
        self._is_branched = self._table["branches"].is_valid().to_numpy()
        for row in np.flatnonzero(self._is_branched).tolist():  # such a row is as long as its longest sequence
            self.lengths[row] = _longest(self._branches(row), int(self.lengths[row]))
        self._has_fields = self._table["row_fields"].null_count < len(self._table)
        self.with_images = self.with_text("images")
        self._digests: dict[Cut | None, Digests] = {}

    def __len__(self) -> int:
        return len(self.lengths)

    @staticmethod
    def _joined(parts: Sequence[Any]) -> Numbers:
        return np.concatenate([np.empty(0, np.int64), *parts])

    def column(self, name: str) -> NDArray[Any]:
        values: NDArray[Any] = self._table[name].to_numpy()
        return values

    def counts(self, name: str, rows: Numbers | None = None) -> Counter[str]:
        """How often each text occurs in a column."""
        column = self._table[name] if rows is None else self._table[name].take(rows)
        return Counter({item["values"]: item["counts"] for item in column.value_counts().to_pylist() if item["values"]})

    def with_text(self, name: str) -> Numbers:
        return np.flatnonzero(self._table[name].is_valid().to_numpy())

    def text(self, name: str, row: int) -> str:
        return str(self._table[name][row])

    def place(self, row: int) -> Place:
        file, line, number = (int(column[row]) for column in self._places)
        return Place(self.source.files[file].name, line, number)

    def _branches(self, row: int) -> Branches:
        numbers = self._table["branches"][row].as_py()
        return [*zip(numbers[::2], numbers[1::2], strict=True)]

    def _stored(self, row: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        batch = int(self._starts.searchsorted(row, "right")) - 1
        offsets, ids, trained = self._parts[batch]
        start, end = offsets[row - self._starts[batch] :][:2].tolist()
        return ids[start:end], trained[start:end]

    def images(self, row: int) -> Images:
        stored = self._table["images"][row].as_py() if len(self.with_images) else None
        return (*starmap(Image, json.loads(stored)),) if stored else ()

    def changed_images(self) -> str | None:
        """If a file has changed since the table was made, a digest of how they all are now."""
        folders = [self.source.layouts[file.name].image_folders for file in self.source.files]
        rows = self.with_text("image_files").tolist()
        return changes((self.text("image_files", row), folders[self._places[0][row]]) for row in rows)

    def example(self, row: int, cut: Cut | None) -> Example:
        (ids, trained), images = self._stored(row), self.images(row)
        fields = json.loads(self.text("row_fields", row)) if self._has_fields else {}
        if cut is None:
            label, types, split = (self._table[name][row].as_py() for name in ("label", "types", "split"))
            types = types and np.array(types, np.uint8)
            return Example(ids.copy(), trained.copy(), self.place(row), label, types, split, fields, images=images)
        kept: Any = slice(cut.length)
        branches: Branches = ()
        if self._is_branched[row]:
            kept = _positions(branches := self._branches(row), len(ids)) < cut.length
            before = np.concatenate([[0], kept.cumsum()])
            branches = [(int(before[start]), shared) for start, shared in branches if shared < cut.length]
        elif images:
            length, images = between_images(ids, images, cut.length)
            kept = slice(length)
        mask = trained[kept] | (cut.train_on_prompt and outside_images(ids[kept], images))
        mask[:1] = False
        return Example(ids[kept].copy(), mask, self.place(row), fields=fields, branches=(*branches,), images=images)

    def digests(self, cut: Cut | None) -> Digests:
        """Of every row, as `example` gives it."""
        if cut in self._digests:
            return self._digests[cut]
        found: list[int] = []
        for first, (offsets, ids, trained) in zip(self._starts, self._parts, strict=False):
            starts, ends = offsets[:-1].astype(np.int64), offsets[1:]
            if cut:
                ends, trained = np.minimum(ends, starts + cut.length), trained | cut.train_on_prompt
            seeds = [0] * len(starts) if cut else self._seeds(self._table.slice(first, len(starts)))
            found += token_digests(ids, trained, starts, ends, bool(cut), seeds)
        for row in np.flatnonzero(self._is_branched).tolist():
            found[row] = branched_digest(self.example(row, cut))
        for row in self.with_images.tolist():
            found[row] = with_images(found[row], self.example(row, cut))
        if self._has_fields:
            found = [*map(with_text, found, self._table["row_fields"].to_pylist())]
        return self._digests.setdefault(cut, np.array(found, np.uint64))

    @staticmethod
    def _seeds(rows: pa.Table) -> list[int]:
        types = rows["types"].combine_chunks()
        values, offsets = types.values.to_numpy().tobytes(), types.offsets.to_pylist()
        each = zip(rows["label"].to_pylist(), rows["split"].to_numpy().tolist(), offsets, offsets[1:], strict=False)
        return [seed_of(label, split, values[start:end]) for label, split, start, end in each]

    def trained_counts(self, lengths: Sequence[int], train_on_prompt: bool) -> list[Numbers]:
        """For each cutoff, every row's trained tokens within it."""
        if train_on_prompt:
            counts = [np.maximum(np.minimum(self.lengths, length) - 1, 0) for length in lengths]
            for row, (own, length) in product(self.with_images.tolist(), zip(counts, lengths, strict=True)):
                own[row] = self.example(row, Cut(length, True)).trained.sum()
            return counts
        found: list[list[Any]] = [[] for _ in lengths]
        for offsets, _, trained in self._parts:
            before = np.concatenate([[0], np.cumsum(trained)])
            starts, ends = offsets[:-1], offsets[1:]
            for parts, length in zip(found, lengths, strict=True):
                parts.append(before[np.minimum(starts + length, ends)] - before[np.minimum(starts + 1, ends)])
        counts = [self._joined(parts) for parts in found]
        for row in np.flatnonzero(self._is_branched).tolist():
            trained = self._stored(row)[1]
            positions = _positions(self._branches(row), len(trained))[trained]
            for own, length in zip(counts, lengths, strict=True):
                own[row] = np.count_nonzero((positions > 0) & (positions < length))
        return counts

    def token_counts(self, rows: Numbers, length: int) -> Numbers:
        """Within this cutoff. What a row's sequences share counts once."""
        counts = np.minimum(self.lengths[rows], length)
        may_be_shorter = np.isin(rows, self.with_images) & (self.lengths[rows] > length)
        for number in np.flatnonzero(self._is_branched[rows] | may_be_shorter).tolist():
            counts[number] = len(self.example(int(rows[number]), Cut(length)).ids)
        return counts

    def by_side(self) -> "TokenTable":
        """For counting tokens only: a table in which pair n is the rows 2n and 2n + 1."""
        table, splits = copy.copy(self), np.split(self.column("split"), self._starts[1:-1])
        table._parts = [
            (np.sort(np.concatenate([offsets, offsets[:-1] + split])), ids, trained)
            for (offsets, ids, trained), split in zip(self._parts, splits, strict=True)
        ]
        table.lengths = self._joined([np.diff(offsets) for offsets, _, _ in table._parts])
        table.with_images = self.with_images[:0]
        return table

    def rows_with_ids_from(self, lowest: int) -> Iterator[int]:
        for start, (offsets, ids, _) in zip(self._starts, self._parts, strict=False):
            yield from (start + np.unique(offsets.searchsorted(np.flatnonzero(ids >= lowest), "right")) - 1).tolist()

    def first_bad_row(self) -> str | None:
        rows = self.with_text("bad")
        return f"{self.place(rows[0])}: {self.text('bad', rows[0])}." if len(rows) else None

    def refuse_bad_rows(self) -> None:
        if first := self.first_bad_row():
            raise UserError(f"{first}\nWith --skip_bad_rows true, such rows are counted and skipped.")

    def keep(self, cut: Cut | None, tally: Tally) -> Numbers:
        """The rows that have something to train. The others are added to the tally, by reason."""
        within, whole = self.trained_counts([cut.length, UNCUT], cut.train_on_prompt) if cut else [self.lengths] * 2
        reasons = {
            "no trained token within cutoff_len": int(((within == 0) & (whole > 0)).sum()),
            "no trained turn": int(((whole == 0) & (self.lengths > 0)).sum()),
        }
        tally.dropped += Counter({"bad row": len(self.with_text("bad"))}) + self.counts("dropped") + Counter(reasons)
        tally.first_bad_row = tally.first_bad_row or self.first_bad_row()
        return np.flatnonzero(within)

    def why_empty(self, dropped: Counter[str], cutoff_len: int) -> str:
        """If no row is kept, for these reasons."""
        reasons = ", ".join(f"{count:,} dropped ({reason})" for reason, count in dropped.items()) or "it is empty"
        lengths = np.maximum(self.lengths, self.column("dropped_length"))
        advice = ""
        if len(long := lengths[lengths > cutoff_len]) and "cutoff_len" in reasons:
            sizes = f"{long.min():,} to " * bool(long.min() < long.max()) + f"{long.max():,}"
            advice = f" cutoff_len is {cutoff_len:,}, and these rows have {sizes} tokens. Raise it, or shorten them."
            advice += " image_max_pixels bounds the tokens of an image." * bool(self.with_text("image_files").size)
        return f"No row is left of {self.source.name}: {reasons}.{advice} {self.first_bad_row() or ''}".strip()

    def count_kept(self, rows: Numbers, cut: Cut | None, tally: Tally) -> None:
        tally.kept += len(rows)
        tally.truncated += int((self.lengths > cut.length if cut else self.column("is_cut"))[rows].sum())
        tally.fell_back += int(self.column("fell_back")[rows].sum())
        tally.reasoning_left_out += int(self.column("reasoning_left_out")[rows].sum())
        for column, counter in (("unused", tally.unused), ("remarks", tally.remarks)):
            for names, count in self.counts(column, rows).items():
                counter.update(dict.fromkeys(names.split("\n"), count))

    def absent_column(self) -> str | None:
        """A field that `columns` names and no row has. `input` is Alpaca's own, and optional."""
        present = {name for names in self.counts("fields") for name in names.split("\n")}
        named = self.source.layout.columns.values()
        return next((name for name in named if name.lower() not in {*present, "", "input"}), None)


class Rows(Sequence[Example]):
    """Chosen rows of several tables, in order. Only their numbers are in memory."""

    def __init__(self, parts: Sequence[tuple[TokenTable, Numbers]], cut: Cut | None, is_mixture: bool = False) -> None:
        self.parts, self.cut = parts, cut
        self.mixed_sizes = [len(rows) for _, rows in parts] * is_mixture
        self.first_epoch: Numbers | None = None  # its order, where that is not the seed's
        self._starts = np.cumsum([0, *(len(rows) for _, rows in parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[position] for position in chosen]
        part = int(self._starts.searchsorted(chosen, "right")) - 1
        table, rows = self.parts[part]
        return table.example(int(rows[chosen - self._starts[part]]), self.cut)

    @cached_property
    def digests(self) -> Digests:
        return np.concatenate([np.empty(0, np.uint64), *(table.digests(self.cut)[rows] for table, rows in self.parts)])

    def ranges(self) -> list[range]:
        """The numbers of each part's rows."""
        return [range(*ends) for ends in pairwise(self._starts.tolist())]

    def order(self, batch_size: int, seed: int, shuffle: bool) -> StepOrder:
        return StepOrder(len(self), batch_size, seed, shuffle, self.first_epoch, self.mixed_sizes)

    def starting_with(self, first_epoch: Numbers) -> "Rows":
        rows = copy.copy(self)
        rows.first_epoch = first_epoch
        return rows

    def where(self, chosen: NDArray[np.bool_]) -> "Rows":
        masks = np.split(chosen, self._starts[1:-1])
        return Rows([(table, rows[mask]) for (table, rows), mask in zip(self.parts, masks, strict=True)], self.cut)

    def by_side(self) -> "Rows":
        """For counting the tokens of pairs."""
        return Rows([(table.by_side(), np.append(2 * rows, 2 * rows + 1)) for table, rows in self.parts], self.cut)

    def counts(self, column: str) -> Counter[str]:
        return sum((table.counts(column, rows) for table, rows in self.parts), Counter())

    @property
    def count_with_images(self) -> int:
        return sum(int(np.isin(rows, table.with_images).sum()) for table, rows in self.parts if len(table.with_images))

    @property
    def has_images(self) -> bool:
        return self.count_with_images > 0

    def images(self) -> Iterator[Images]:
        """Of each row that has any, uncut."""
        for table, rows in self.parts:
            yield from map(table.images, rows[np.isin(rows, table.with_images)].tolist())

    def records(self) -> Numbers:
        """For each row, the number of the record that it is of, from 0: a long document has several rows."""
        starts = []
        for table, rows in self.parts:
            places = np.stack([table.column(name)[rows] for name in ("file", "row")])
            starts.append(np.diff(places, prepend=-1).any(0) | (np.diff(rows, prepend=-1) < 1))
        return np.cumsum(TokenTable._joined(starts)) - 1

    def full_lengths(self) -> Numbers:
        return TokenTable._joined([table.lengths[rows] for table, rows in self.parts])

    def token_counts(self, length: int) -> Numbers:
        return TokenTable._joined([table.token_counts(rows, length) for table, rows in self.parts])

    def trained_counts(self, lengths: Sequence[int]) -> list[Numbers]:
        """For each cutoff, every row's trained tokens within it."""
        everything = bool(self.cut and self.cut.train_on_prompt)
        found = [[c[rows] for c in table.trained_counts(lengths, everything)] for table, rows in self.parts]
        return [TokenTable._joined([part[index] for part in found]) for index in range(len(lengths))]

    def with_ids_from(self, lowest: int) -> Iterator[Example]:
        """Among them is every row that has such a token."""
        for table, rows in self.parts:
            for row in np.intersect1d(rows, np.fromiter(table.rows_with_ids_from(lowest), np.int64)):
                yield table.example(int(row), self.cut)
