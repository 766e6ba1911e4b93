"""Which rows a run has trained. They must stay as they are when it resumes, and any others may change."""

from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from shardtune.console import say
from shardtune.data.digests import Digests, block_digests, first_copies
from shardtune.data.loading import Examples
from shardtune.data.stream import Cursor, RowStream
from shardtune.data.table import Numbers, Rows
from shardtune.errors import some_of
from shardtune.options.recipes import RecipeOptions

FILE = "rows.safetensors"


class TrainedRowsChanged(Exception):
    """The message says where."""


@dataclass(frozen=True)
class DataOrder:
    """How a resumed run goes through data that has changed, where a new run would go another way."""

    held: NDArray[np.bool_] | None = None  # the rows that `val_size` holds out
    first_epoch: Numbers | None = None  # its order
    cursor: dict[str, Any] | None = None
    drops_copies: bool = True  # of held-out rows, which the first release trained

    def applied_to(self, data: Examples) -> Examples:
        data = data if self.drops_copies else data.keeping_copies()
        data = data if self.held is None else data.holding_out(self.held)
        return data if self.first_epoch is None else replace(data, train=data.train.starting_with(self.first_epoch))


@dataclass(frozen=True)
class Progress:
    """What a checkpoint tells of the rows. Format 1 has no `record`."""

    steps: int
    cursor: dict[str, Any] | None
    record: dict[str, Any]

    @classmethod
    def read(cls, state_folder: Path, position: dict[str, Any]) -> Self:
        record = load_file(state_folder / FILE) if (state_folder / FILE).exists() else {}
        return cls(position["steps"], position.get("cursor"), record)


def _read(rows: Rows, options: RecipeOptions, steps: int) -> Numbers:
    """The rows of the first epoch's steps so far."""
    assert options.global_batch_size
    order = rows.order(options.global_batch_size, options.seed, options.shuffle)
    return order.numbers(0)[: steps * options.global_batch_size]


def write_record(state_folder: Path, data: Examples, options: RecipeOptions, steps: int) -> None:
    record: dict[str, Any] = {"training": data.train.digests, "evaluation": data.evaluation.digests}
    if not data.stream and len(read := _read(data.train, options, steps)) < len(data.train):
        record["read"] = read
    if data.held is not None:
        record |= {"held": np.flatnonzero(data.held), "unsplit": np.array([len(data.held)])}
    save_file(record, state_folder / FILE)


def longest_trained(data: Examples, options: RecipeOptions, steps: int, cursor: dict[str, Any] | None) -> int:
    """In the tokens that `cutoff_len` counts: those of a row, or of each side of a pair."""
    if data.stream:
        return min(Cursor.of(cursor).longest, options.cutoff_len)
    is_read = np.zeros(len(data.train), bool)
    is_read[_read(data.train, options, steps)] = True
    rows = data.train.where(is_read)
    rows = rows.by_side() if any(row.split for row in rows[:1]) else rows
    return min(int(rows.full_lengths().max(initial=0)), options.cutoff_len)


def kept_split(data: Examples, record: dict[str, Any]) -> NDArray[np.bool_] | None:
    """`val_size` draws by position, so one row more or less would move trained rows into the evaluation."""
    if data.held is None or data.unsplit is None or "held" not in record:
        return None
    if len(data.held) == record.get("unsplit", [len(record["training"]) + len(record["evaluation"])])[0]:
        held = np.zeros_like(data.held)
        held[record["held"]] = True
    else:
        digests = data.unsplit.digests
        held = first_copies(digests, record["evaluation"]) | (data.held & ~np.isin(digests, record["training"]))
    return held if held.any() and not held.all() and (held != data.held).any() else None


def _sizes(before: dict[str, Any], now: dict[str, Any]) -> str:
    return f"had {before['rows']:,} rows of {before['tokens']:,} tokens, and has {now['rows']:,} of {now['tokens']:,}"


def _differing(before: dict[str, Any], now: dict[str, Any], digests: Digests | None, rows: Rows) -> Numbers | None:
    """The positions that may hold another row than they did, or None if nothing has changed."""
    if "digests" in before:  # format 1
        blocks = zip(before["digests"], block_digests(rows, before["block"]), strict=False)
        positions = np.flatnonzero(np.repeat([old != new for old, new in blocks], before["block"])[: len(rows)])
        return positions if len(positions) or before["rows"] != len(rows) else None
    if before["digest"] == now["digest"]:
        return None
    if digests is None:
        return np.arange(len(rows))
    shared = min(len(digests), len(rows))
    return np.append(np.flatnonzero(digests[:shared] != rows.digests[:shared]), np.arange(shared, len(rows)))


def changed_sizes(before: dict[str, Any], now: dict[str, Any], rows: Rows) -> str | None:
    """None if the rows are as they were."""
    return None if _differing(before, now, None, rows) is None else _sizes(before, now)


def follow_rows(
    before: dict[str, Any], now: dict[str, Any], rows: Rows, options: RecipeOptions, progress: Progress | None
) -> tuple[str | None, Numbers | None]:
    """What has changed, and the first epoch's order unless it is the seed's. Without `progress`, all are trained."""
    record = progress.record if progress else {}
    differing, change = _differing(before, now, record.get("training"), rows), None
    if differing is not None:
        change = f"the training data {_sizes(before, now)}"
        if record or "digests" in before:
            near = "at" if before.get("block", 1) == 1 else "at or soon after"
            change += (
                f"; the first difference is {f'{near} {rows[differing[0]].place}' if len(differing) else 'at its end'}"
            )
            change += ", in its text or its images" * any(rows[row].images != () for row in differing[:1])
    if progress and "read" in record:
        return change, _first_epoch(rows, options, record, change)
    if differing is None:
        return None, None
    is_in_place = not record and before["rows"] == len(rows)  # all that can be shown for format 1
    if progress and is_in_place and not np.isin(differing, _read(rows, options, progress.steps)).any():
        return change, None
    raise TrainedRowsChanged(f"{change}, and the run may have trained every row that differs")


def _first_epoch(rows: Rows, options: RecipeOptions, record: dict[str, Any], change: str | None) -> Numbers | None:
    """The trained rows, wherever they now are, and then the others in the order that the seed gives them."""
    order, trained = _read(rows, options, len(rows)), record["training"][record["read"]]
    if np.array_equal(rows.digests[order[: len(trained)]], trained):
        return None
    is_read = first_copies(rows.digests[order], trained)
    if lost := len(trained) - int(is_read.sum()):
        numbers = np.sort(record["read"][~first_copies(trained, rows.digests)])
        is_in_place = len(rows) == len(record["training"])
        places = f": {some_of((rows[number].place for number in numbers[:3]), separator='; ')}" * is_in_place
        raise TrainedRowsChanged(f"{change}\n  {lost:,} of the rows that were trained differ or are gone{places}")
    return np.concatenate([order[is_read], order[~is_read]])


def follow_stream(
    stream: RowStream, options: RecipeOptions, progress: Progress | None, is_same: bool
) -> dict[str, Any]:
    """Returns the cursor after the trained rows. With `is_same`, only the stream's images may have changed."""
    if not progress or (trained := Cursor.of(progress.cursor).trained) is None:
        raise TrainedRowsChanged(
            "the streamed files have changed, or their options, and the trained rows are not known"
        )
    why = "has images" if is_same else "has changed"
    say(f"The stream {why}, so its first {progress.steps:,} steps are read again, to compare their rows.")
    assert options.global_batch_size
    steps = stream.steps(Cursor.of(None), options.global_batch_size, options.shuffle)
    *_, cursor = next(islice(steps, progress.steps - 1, None))
    if cursor.trained != trained:
        raise TrainedRowsChanged(
            f"the streamed files have changed, or their options{' or images' * stream.has_images}, so that the "
            "trained steps have other rows. A block of buffer_size records is shuffled as one: mend a row in its "
            "place, and add or remove only in later blocks"
        )
    return cursor.state_dict()
