"""The labels of a classifier's data, and what is suspect about them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from statistics import median

from shardtune.console import warn
from shardtune.data.examples import Examples
from shardtune.errors import UserError, some_of, suggestion

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_USUAL_CLASS = 5  # rows


def training_labels(data: Examples) -> list[str]:
    """In order. Numbers go by their value, so that the classes 0 to 11 keep their numbers as their ids."""
    counts = data.train.counts("label")
    names = sorted(counts)
    if all(map(_NUMBER.fullmatch, names)):
        names.sort(key=float)
    for doubt in _doubts(names, counts):
        warn(doubt)
    return names


def _doubts(names: list[str], counts: Counter[str]) -> Iterator[str]:
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        yield f"These labels differ only in case, and are trained as different classes: {some_of(map(repr, alike))}."
    if median(counts.values()) >= _USUAL_CLASS and (lone := [name for name in names if counts[name] == 1]):
        yield f"These labels have a single row, as a slip or a table's total would: {some_of(map(repr, lone))}."
    if names[:3] == ["-1", "0", "1"]:
        yield f"The label -1 is a class, with id 0. If its {counts['-1']:,} rows are unlabelled, drop them."
    if all(map(_NUMBER.fullmatch, names)) and any("." in name for name in names):
        yield f"The labels look like scores. There is no regression, so they are trained as {len(names):,} classes."


def check_evaluation(data: Examples, known: Collection[str]) -> None:
    if unseen := data.evaluation.counts("label").keys() - known:
        row = next(row for row in data.evaluation if row.label in unseen)
        others = f" Nor has any {some_of(map(repr, sorted(unseen - {row.label})), 5)}." if len(unseen) > 1 else ""
        raise UserError(
            f"{row.place}: this evaluation row has the label {row.label!r}, and no training row has."
            f"{others or suggestion(str(row.label), known)} The training labels: {some_of(known)}."
        )
    trained, evaluated = (
        {name.count(", "): name for name in rows.counts("layout")} for rows in (data.train, data.evaluation)
    )
    if odd := evaluated.keys() - trained.keys():
        raise UserError(
            f"The training rows are read from the fields {next(iter(trained.values()))}, and the evaluation rows from "
            f"{evaluated[odd.pop()]}. Both need a pair of texts, or neither."
        )
