"""What `check_data` reports: layouts, repeats, leaks into the evaluation, special tokens, and sample rows."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from shardtune.data.diagnostics.images import decoded, described
from shardtune.data.labels import declared_numbers
from shardtune.data.loading import Examples
from shardtune.data.row_format import Cut
from shardtune.data.table import Example, Rows
from shardtune.errors import some_of

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_SHOWN = 600  # characters of one stretch of a sample


def printable(text: str) -> str:
    """Data must not steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _digests(rows: Rows) -> NDArray[np.uint64]:
    """[2, rows]: of each uncut row, and of what it holds before its last answer."""
    found = bytearray()
    for row in Rows(rows.parts, rows.cut and Cut()):
        first = row.sides()[0]
        starts: Any = (
            np.flatnonzero(first.trained[1:] & ~first.trained[:-1]) if rows.cut or row.split or row.label else []
        )
        question = row.ids[: starts[-1] + 1] if len(starts) and starts[-1] else row.ids  # a document has none
        images = "".join(image.digest for image in row.images).encode()
        for part in (row.ids.tobytes() + (row.label or "").encode(), question.tobytes()):
            found += hashlib.blake2b(part + images, digest_size=8).digest()
    return np.frombuffer(found, np.uint64).reshape(-1, 2).T


def _repeats(digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
    repeats = np.ones(len(digests), bool)
    repeats[np.unique(digests, return_index=True)[1]] = False
    return repeats


def _labels(data: Examples) -> Iterator[str]:
    meant, labels = declared_numbers(data), Counter[str]()
    for name, count in data.classes(data.train).items():
        labels[meant.get(name, name)] += count
    if labels:
        counted = (f"{name} ({count:,})" for name, count in labels.most_common())
        yield f"{len(labels):,} labels: {some_of(counted, 100)}."
        if unseen := {meant.get(name, name) for name in data.classes(data.evaluation)} - labels.keys():
            yield f"Evaluation labels that are never trained: {some_of(sorted(unseen))}."


def data_warnings(data: Examples) -> Iterator[str]:
    both = (*data.train.parts, *data.evaluation.parts)
    layouts: dict[str, Counter[str]] = {}
    for table, rows in both:
        layouts.setdefault(table.source.name, Counter()).update(table.counts("layout", rows))
    for name, counts in layouts.items():
        yield f"Layout of {name}: {', '.join(f'{layout} ({count:,} rows)' for layout, count in counts.items())}."

    yield from _labels(data)

    whole, question = _digests(data.train)

    def line(title: str, rows: Rows, chosen: NDArray[np.bool_], own: NDArray[np.uint64], others: Any) -> str:
        if not chosen.any():
            return f"{title}: none."
        first = int(chosen.argmax())
        twin = data.train[int((others == own[first]).argmax())]
        return f"{title}: {chosen.sum():,}. The first is {rows[first].place}, like {twin.place}."

    yield line("Duplicate training rows", data.train, _repeats(whole), whole, whole)
    yield line(
        "Repeated prompts with another answer", data.train, _repeats(question) & ~_repeats(whole), question, question
    )
    if data.evaluation:
        held, held_question = _digests(data.evaluation)
        leaked = np.isin(held, whole)
        yield line("Evaluation rows that are also trained on", data.evaluation, leaked, held, whole)
        asked = np.isin(held_question, question) & ~leaked
        yield line(
            "Evaluation prompts that are trained with another answer", data.evaluation, asked, held_question, question
        )

    marked = [(table, row) for table, rows in both for row in np.intersect1d(table.with_text("special"), rows).tolist()]
    if not marked:
        yield "Rows with a special token in their text: none."
    else:
        table, row = marked[0]
        yield (
            f"Rows with a special token in their text: {len(marked):,}. The first is {table.place(row)}, with "
            f"{table.text('special', row)}. The model reads such text as the token itself."
        )


def sample_rows(data: Examples, count: int) -> list[Example]:
    """Spread over the data. If any row has an image, one of these has."""
    count = min(count, len(data.train))
    rows = [data.train[number * len(data.train) // count] for number in range(count)]
    if rows and data.train.has_images and not any(row.images for row in rows):
        rows[-1] = next((row for row in data.train if row.images), rows[-1])
    return rows


def samples(data: Examples, count: int) -> Iterator[tuple[str, Text]]:
    """So many rows, each with a heading."""
    for row in sample_rows(data, count):
        parts = row.sides() if row.split else row.sequences()
        names = [f", sequence {number} of {len(parts)}" * bool(row.branches) for number in range(1, len(parts) + 1)]
        for name, side in zip((", chosen", ", rejected") if row.split else names, parts, strict=True):
            trains, label = data.row_format.trains_tokens, f"the label {row.label}"
            what = (
                f"the {side.trained.sum():,} in ⟦ ⟧ are trained{f' with {label}' * bool(row.label)}"
                if trains
                else label
            )
            shown = side if trains else Example(row.ids, ~row.trained, row.place)
            yield (
                printable(f"{row.place}{name}: {len(side.ids):,} tokens, and {what}"),
                highlighted(shown, data.row_format.tokenizer),
            )


def highlighted(row: Example, tokenizer: Any) -> Text:
    """The row's text, with each trained stretch in colour and between ⟦ and ⟧."""
    shown, end, before = Text(), 0, ""
    for is_trained, run in groupby(row.trained.tolist()):
        end += len(list(run))
        # From the start each time: alone, a stretch could lose its leading space.
        through = decoded(tokenizer, row.ids[:end], row.images, described, clean_up_tokenization_spaces=False)
        text, before = through[len(before) :], through
        if len(text) > _MOST_SHOWN:
            half = _MOST_SHOWN // 2
            text = f"{text[:half]} … {len(text) - _MOST_SHOWN:,} characters … {text[-half:]}"
        shown.append(printable(f"⟦{text}⟧" if is_trained else text), "bold green" if is_trained else "dim")
    return shown
