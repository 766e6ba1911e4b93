"""`streaming`: rows are tokenised as they are needed, and nothing is stored.

An epoch is cut into blocks of `buffer_size` records, and each block is shuffled on its own. A place in the stream is
then three numbers, and reaching it again needs the earlier records parsed but not tokenised.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, Self

import numpy as np

from shardtune.console import warn
from shardtune.data.digests import Digests, chained
from shardtune.data.encoding import Encoder, in_batches
from shardtune.data.mixing import NO_SHARE, mixed_stream
from shardtune.data.records import Place
from shardtune.data.row_format import RowFormat
from shardtune.data.sources.source import Source
from shardtune.data.table import COPY, Example, Rows, Tally, TokenTable
from shardtune.errors import UserError
from shardtune.options.data import DataOptions
from shardtune.packing.plan import evenly_mixed

_Record = tuple[int, tuple[Place, Any]]  # with the number of its source


@dataclass(frozen=True)
class Cursor:
    """After `used` rows of a block. `tally` counts the first epoch's blocks, up to and with this one if any is used."""

    epoch: int
    block: int
    used: int
    tally: Tally
    trained: str | None = ""  # a digest of all steps so far. Format 1 has none.
    longest: int = 0  # of their rows

    def state_dict(self) -> dict[str, Any]:
        tally = {name: dict(value) if isinstance(value, dict) else value for name, value in vars(self.tally).items()}
        return {**vars(self), "tally": tally}

    @classmethod
    def of(cls, stored: dict[str, Any] | None) -> Self:
        if stored is None:
            return cls(1, 0, 0, Tally())
        tally: Any = {
            name: Counter(value) if isinstance(value, dict) else value for name, value in stored["tally"].items()
        }
        place = stored["epoch"], stored["block"], stored["used"]
        return cls(*place, Tally(**tally), stored.get("trained"), stored.get("longest", 0))


class RowStream:
    """With `val_size`, its first records are held out."""

    def __init__(self, sources: Sequence[Source], row_format: RowFormat[Any], options: DataOptions, seed: int) -> None:
        if sampled := [source.name for source in sources if source.num_samples]:
            raise UserError(f"{sampled[0]} has num_samples, which needs all its rows, so it cannot be streamed.")
        self.sources, self._options, self._seed = sources, options, seed
        self._encoders = [Encoder(source, row_format) for source in sources]
        self._cut, self._held = row_format.cut, int(options.val_size)
        self._copies: Digests | None = None  # of the held-out rows
        self.has_images = False  # among the first records of any source
        for number, source in enumerate(sources):  # so that a later source's fault shows before the model loads
            if not (first := [(number, record) for record in islice(source.records(), 256)]):
                raise UserError(f"No row is left of {source.name}: it is empty.")
            rows = self._rows(first, Tally())
            self.has_images |= rows.has_images
            if absent := rows.parts[0][0].absent_column():
                warn(f"None of the first rows of {source.name} has the field {absent!r}, which `columns` names.")
        self.held_out_tally = Tally()
        self._skipped = Counter[int]()  # the records at the start of each source that are held out
        held = list(islice(self._records(), self._held))
        self._skipped.update(number for number, _ in held)
        self.held_out = self._rows(held, self.held_out_tally)
        if options.mix_strategy != "concat":
            self._check_mixture(row_format)
        self._copies = self.held_out.digests if self._held else None
        first = list(islice(self._records(), 256))
        self.opening = self._rows(first, tally := Tally())
        if not self.opening and tally.dropped.total() < 256:
            raise UserError(self._why_empty())

    def keeping_copies(self) -> Self:
        stream = copy.copy(self)
        stream._copies = None
        return stream

    def _records(self) -> Iterator[_Record]:
        return mixed_stream([partial(self._of_source, number) for number in range(len(self.sources))], self._options)

    def _of_source(self, number: int) -> Iterator[tuple[Place, Any]]:
        return islice(self.sources[number].records(), self._skipped[number], None)

    def _check_mixture(self, row_format: RowFormat[Any]) -> None:
        if empty := [one.name for number, one in enumerate(self.sources) if not next(self._of_source(number), None)]:
            raise UserError(NO_SHARE.format(empty[0]))
        if row_format.splits_long_records:
            warn("In a stream the shares are of documents, and a long document has several rows.")

    def _why_empty(self) -> str:
        """By its first records."""
        first = list(islice(self._records(), 256))
        if not (parts := self._rows(first, tally := Tally()).parts):
            return f"No row is left to train on in {', '.join(source.name for source in self.sources)}."
        return parts[0][0].why_empty(tally.dropped, self._options.cutoff_len)

    def _rows(self, records: Sequence[_Record], tally: Tally) -> Rows:
        """Source after source."""
        parts = []
        for number, own in groupby(sorted(records, key=itemgetter(0)), itemgetter(0)):
            batches = [*map(self._encoders[number], in_batches(record for _, record in own))]
            table = TokenTable(batches, self.sources[number])
            if not self._options.skip_bad_rows:
                table.refuse_bad_rows()
            kept = table.keep(self._cut, tally)
            if self._copies is not None:
                is_copy = np.isin(table.digests(self._cut)[kept], self._copies)
                tally.dropped += Counter({COPY: int(is_copy.sum())})
                kept = kept[~is_copy]
            table.count_kept(kept, self._cut, tally)
            parts.append((table, kept))
        return Rows(parts, self._cut, self._options.mix_strategy != "concat")

    def _epoch(self, at: Cursor, shuffle: bool) -> Iterator[tuple[Example, Cursor]]:
        """The rest of an epoch. Returns with `self._tally` complete."""
        size, self._tally = self._options.buffer_size, at.tally
        records = islice(self._records(), at.block * size, None)
        for block, chunk in enumerate(iter(lambda: list(islice(records, size)), []), at.block):
            used = at.used if block == at.block else 0
            self._tally = copy.deepcopy(self._tally)
            rows = self._rows(chunk, self._tally if at.epoch == 1 and not used else Tally())
            # The first block's seed is that of an epoch without streaming, so data that fits it trains the same.
            seed = [self._seed, at.epoch - 1, *([block] if block else [])]
            order = np.random.RandomState(seed).permutation(len(rows)) if shuffle else np.arange(len(rows))
            for position, index in enumerate(evenly_mixed(order, rows.mixed_sizes)[used:].tolist(), used + 1):
                yield rows[index], Cursor(at.epoch, block, position, self._tally)

    def steps(self, at: Cursor, size: int, shuffle: bool) -> Iterator[tuple[list[Example], int, Cursor]]:
        """Without end: each step's rows, its epoch, and the cursor after it, which is the next epoch's at an end."""
        while True:
            rest, epoch = self._epoch(at, shuffle), at.epoch
            if not (step := list(islice(rest, size))):
                raise UserError(self._why_empty())
            while step:
                following = list(islice(rest, 1))
                rows, after = (
                    [row for row, _ in step],
                    step[-1][1] if following else Cursor(epoch + 1, 0, 0, self._tally),
                )
                trained = None if at.trained is None else chained(at.trained, rows)
                at = replace(after, trained=trained, longest=max(at.longest, *(row.longest for row in rows)))
                yield rows, epoch, at
                step = following + list(islice(rest, size - 1))
