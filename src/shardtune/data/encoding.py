"""From records to an Arrow batch of tokens. Training, streaming and the tools all go through here.

A batch has a row for every record, kept or not, at full length: cutting and selecting come later, and so
need no new cache.
"""

import multiprocessing
import os
import re
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from shardtune.data.conversations import Conversation, to_conversation
from shardtune.data.records import BadRow, Place
from shardtune.data.sources import Source
from shardtune.data.templates import Encoded, Template
from shardtune.errors import TrainingError

SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.uint8()),  # a byte each, so that NumPy can map them
        "file": pa.int32(),  # its position among the source's
        "line": pa.int64(),
        "row": pa.int64(),
        "bad": pa.string(),  # why the record cannot be read
        "empty": pa.bool_(),
        "layout": pa.string(),
        "fields": pa.string(),  # all of the record's, and those with a value that is not read; each joined by newlines
        "unused": pa.string(),
        "remarks": pa.string(),
        "special": pa.string(),  # the first special token inside the record's own text
        "fell_back": pa.bool_(),
    }
)
BATCH_ROWS = 1000
_BATCHES_BEFORE_A_POOL = 4
_MOST_WORKERS = 16  # more would wait for the process that parses the files
_NOTHING = Encoded(np.empty(0, np.int32), np.empty(0, bool), False)
Numbered = Sequence[tuple[Place, Any]]


class Encoder:
    def __init__(self, source: Source, template: Template, last_turn_only: bool) -> None:
        self._layout, self._template, self._last_turn_only = source.layout, template, last_turn_only
        self._positions = {file.name: position for position, file in enumerate(source.files)}
        special = [token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(re.escape(token) for token in special if token.strip()) or "(?!)")

    def __call__(self, records: Numbered) -> pa.RecordBatch:
        read: list[Conversation | BadRow] = []
        for _, record in records:
            try:
                read.append(to_conversation(record, self._layout))
            except BadRow as error:
                read.append(error)
        wanted = {index: row for index, row in enumerate(read) if isinstance(row, Conversation) and not row.is_empty}
        results = dict(zip(wanted, self._template.encode_many([*wanted.values()], self._last_turn_only), strict=True))
        outcomes = [results.get(index, row) for index, row in enumerate(read)]
        encoded = [outcome if isinstance(outcome, Encoded) else _NOTHING for outcome in outcomes]
        good = [row if isinstance(row, Conversation) else None for row in read]

        offsets = np.cumsum([0, *(len(row.ids) for row in encoded)])
        columns = [
            pa.LargeListArray.from_arrays(offsets, np.concatenate([row.ids for row in encoded])),
            pa.LargeListArray.from_arrays(offsets, np.concatenate([row.trained for row in encoded]).view(np.uint8)),
            [self._positions[place.file] for place, _ in records],
            [place.line for place, _ in records],
            [place.row for place, _ in records],
            [_storable(str(outcome)) if isinstance(outcome, BadRow) else None for outcome in outcomes],
            [isinstance(outcome, Conversation) for outcome in outcomes],
            [row and row.layout for row in good],
            [row and _storable("\n".join(row.fields)) for row in good],
            [row and _storable("\n".join(row.unused)) for row in good],
            [row and "\n".join(row.remarks) for row in good],
            [row and self._first_special(row) for row in good],
            [row.fell_back for row in encoded],
        ]
        return pa.record_batch(columns, schema=SCHEMA)

    def _first_special(self, conversation: Conversation) -> str | None:
        for message in (*conversation.messages, *conversation.tools):
            for value in message.values():
                if found := self._special.search(value if isinstance(value, str) else repr(value)):
                    return found[0]
        return None


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def in_batches(records: Iterable[tuple[Place, Any]], size: int = BATCH_ROWS) -> Iterator[Numbered]:
    rest = iter(records)
    while batch := list(islice(rest, size)):
        yield batch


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
