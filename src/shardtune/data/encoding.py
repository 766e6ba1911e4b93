"""From records to an Arrow batch of tokens. Training, streaming and the tools all go through here.

A batch has at least one row for every record, kept or not: selecting comes later, and so needs no new cache.
"""

import json
import multiprocessing
import os
import pickle
import re
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import astuple
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from shardtune.data.images.sources import ImageSource, stamped
from shardtune.data.records import BadRow, Place
from shardtune.data.row_format import Encoded, Reading, RowFormat
from shardtune.data.sources.source import Source
from shardtune.data.tokens import in_groups
from shardtune.errors import TrainingError

SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.uint8()),  # a byte each, so that NumPy can map them
        "types": pa.large_list(pa.uint8()),
        "label": pa.string(),
        "classes": pa.string(),  # as JSON, and only in the first row of the batch that has them
        "split": pa.int64(),
        "branches": pa.large_list(pa.int64()),  # two numbers for each
        "reasoning_left_out": pa.int64(),
        "row_fields": pa.string(),  # the task's own, as JSON
        "file": pa.int32(),  # its position among the source's
        "line": pa.int64(),
        "row": pa.int64(),
        "bad": pa.string(),  # why the record cannot be read
        "dropped": pa.string(),  # why it has nothing to train
        "dropped_length": pa.int64(),
        "layout": pa.string(),
        "fields": pa.string(),  # all of the record's, and those with a value that is not read; each joined by newlines
        "unused": pa.string(),
        "remarks": pa.string(),
        "special": pa.string(),  # the first special token inside the record's own text
        "fell_back": pa.bool_(),
        "is_cut": pa.bool_(),
        "images": pa.large_string(),  # as JSON: the fields of each `Image`
        "image_files": pa.large_string(),  # as JSON: the files that the record needs, each with its stamp
    }
)
_BATCH_ROWS, _BATCH_BYTES = 1000, 2**20
_BATCHES_BEFORE_A_POOL = 4
_MOST_WORKERS = 16  # more would wait for the process that parses the files
_NOTHING = Encoded.dropped(None)
Numbered = Sequence[tuple[Place, Any]]
_Read = tuple[Reading | BadRow, str | None]  # with the task's own fields


class Encoder:
    def __init__(self, source: Source, row_format: RowFormat[Any]) -> None:
        self._layouts, self._row_format = source.layouts, row_format
        self._positions = {file.name: position for position, file in enumerate(source.files)}
        declared = row_format.row_fields.model_fields if row_format.row_fields else {}
        self._own_names = {(field.alias or name).lower(): field.alias or name for name, field in declared.items()}
        special = [token.content for token in row_format.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(re.escape(token) for token in special if token.strip()) or "(?!)")

    def __call__(self, records: Numbered) -> pa.RecordBatch:
        read = [self._read(*record) for record in records]
        # Before the images are read, so that one which changes meanwhile is read again the next time.
        stamps = {id(row): stamped(row.image_sources()) for row, _ in read if isinstance(row, Reading)}
        places, readings, faults, encoded, own_fields = zip(*self._rows(records, read), strict=True)
        offsets = np.cumsum([0, *(len(row.ids) for row in encoded)])
        columns = [
            pa.LargeListArray.from_arrays(offsets, np.concatenate([row.ids for row in encoded])),
            pa.LargeListArray.from_arrays(offsets, np.concatenate([row.trained for row in encoded]).view(np.uint8)),
            [row.types or None for row in encoded],
            [row.label for row in encoded],
            _each_once(row.classes if row else () for row in readings),
            [row.split for row in encoded],
            [[*chain(*row.branches)] or None for row in encoded],
            [row.reasoning_left_out for row in encoded],
            own_fields,
            [self._positions[place.file] for place in places],
            [place.line for place in places],
            [place.row for place in places],
            [fault and _storable(str(fault)) for fault in faults],
            [row.why_dropped for row in encoded],
            [row.dropped_length for row in encoded],
            [row and row.layout for row in readings],
            [row and _storable("\n".join(row.fields)) for row in readings],
            [
                row and _storable("\n".join(name for name in row.unused if name.lower() not in self._own_names))
                for row in readings
            ],
            [row and "\n".join(row.remarks + own.remarks) for row, own in zip(readings, encoded, strict=True)],
            [row and self._first_special(row) for row in readings],
            [row.fell_back for row in encoded],
            [row.is_cut for row in encoded],
            [json.dumps([*map(astuple, row.images)]) if row.images else None for row in encoded],
            [_image_files(stamps.get(id(row), []), own) for row, own in zip(readings, encoded, strict=True)],
        ]
        return pa.record_batch(columns, schema=SCHEMA)

    def _read(self, place: Place, record: Any) -> _Read:
        try:
            return self._row_format.read(record, self._layouts[place.file]), self._own_fields(record)
        except BadRow as error:
            return error, None

    def _rows(
        self, records: Numbered, read: Sequence[_Read]
    ) -> Iterator[tuple[Place, Reading | None, BadRow | None, Encoded, str | None]]:
        usable = [row for row, _ in read if isinstance(row, Reading) and not row.why_dropped]
        results = iter(self._encode(usable))
        for (place, _), (reading, own) in zip(records, read, strict=True):
            if isinstance(reading, BadRow):
                yield place, None, reading, _NOTHING, None
            elif reading.why_dropped:
                yield place, reading, None, Encoded.dropped(reading.why_dropped), None
            elif isinstance(result := next(results), BadRow):
                yield place, reading, result, _NOTHING, None
            else:
                yield place, reading, None, result[0], own
                # A record's warnings are stored with its first row only.
                yield from ((place, Reading(layout=reading.layout), None, row, own) for row in result[1:])

    def _encode(self, readings: Sequence[Reading]) -> Sequence[Sequence[Encoded] | BadRow]:
        try:
            return self._row_format.encode(readings)
        except BadRow as error:  # find the row that it is about
            return [error] if len(readings) == 1 else [self._encode([reading])[0] for reading in readings]

    def _own_fields(self, record: Any) -> str | None:
        """As with the shipped fields, a name's case does not matter, and a null or an empty cell counts as missing."""
        if not (declared := self._row_format.row_fields):
            return None
        given = {
            own: value
            for name, value in (record.items() if isinstance(record, dict) else ())
            if (own := self._own_names.get(str(name).strip().lower())) and value not in (None, "")
        }
        try:
            checked = declared.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadRow(f"the field {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        return json.dumps(checked.model_dump(mode="json"))

    def _first_special(self, reading: Reading) -> str | None:
        return next((found[0] for found in map(self._special.search, reading.texts()) if found), None)


def _image_files(named: list[Any], row: Encoded) -> str | None:
    """Those that the record names, and those in which the cache keeps its other images."""
    given = {name for name, _ in named}
    files = named + stamped(ImageSource(image.path) for image in row.images if image.name not in given)
    return json.dumps(files) if files else None


def _each_once(values: Iterable[tuple[str, ...]]) -> list[str | None]:
    seen: set[tuple[str, ...]] = {()}
    texts: list[str | None] = []
    for value in values:
        texts.append(None if value in seen else json.dumps(value))
        seen.add(value)
    return texts


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def in_batches(records: Iterable[tuple[Place, Any]]) -> Iterator[Numbered]:
    return in_groups(records, lambda record: len(pickle.dumps(record[1])), _BATCH_BYTES, _BATCH_ROWS)


def encode_in_parallel(encoder: Encoder, batches: Iterator[Numbered], workers: int | None) -> Iterator[pa.RecordBatch]:
    """In order. Templates are rendered in Python, so the tokenizer's own threads would not fill the cores."""
    workers = workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    opening = list(islice(batches, _BATCHES_BEFORE_A_POOL + 1))
    if workers == 1 or len(opening) <= _BATCHES_BEFORE_A_POOL:
        yield from map(encoder, chain(opening, batches))
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # unset, each fork prints a warning
    pending: deque[Future[pa.RecordBatch]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _become_worker, (encoder,))
    try:
        for batch in chain(opening, batches):
            pending.append(pool.submit(_work, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise TrainingError("A tokenising process died, perhaps for memory. Lower preprocessing_num_workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


_own: list[Encoder] = []


def _become_worker(encoder: Encoder) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the parent's threads do not exist in a fork
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _own.append(encoder)


def _work(batch: Numbered) -> pa.RecordBatch:
    return _own[0](batch)
