"""The training and evaluation rows of a run, as tokens, with a count of everything that was cut or dropped."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.data.conversations import to_conversation
from shardtune.data.files import BadRow, Place, read_records
from shardtune.data.templates import Template, choose_template
from shardtune.errors import UserError
from shardtune.options.data import DataOptions


@dataclass(frozen=True, slots=True)
class Example:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # whether each token is predicted from those before it; never the first
    place: Place


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    fell_back: int = 0
    first_bad_row: str | None = None


@dataclass(frozen=True)
class Examples:
    train: list[Example]
    evaluation: list[Example]
    template: str
    tally: Tally

    def summary(self) -> dict[str, Any]:
        return {
            "rows_kept": len(self.train) + len(self.evaluation),
            "rows_dropped": self.tally.dropped.total(),
            "rows_dropped_by_reason": dict(self.tally.dropped),
            "rows_truncated": self.tally.truncated,
            "rows_in_fallback_form": self.tally.fell_back,
            "train_rows": len(self.train),
            "eval_rows": len(self.evaluation),
        }

    def describe(self) -> str:
        tokens = sum(len(row.ids) for row in self.train)
        trained = sum(int(row.trained.sum()) for row in self.train)
        lines = [
            f"Data: {len(self.train):,} training rows ({tokens:,} tokens, {trained:,} of them trained) "
            f"and {len(self.evaluation):,} for evaluation. Template: {self.template}."
        ]
        lines += [f"  {count:,} dropped: {reason}." for reason, count in self.tally.dropped.items()]
        if self.tally.first_bad_row:
            lines.append(f"  The first bad row: {self.tally.first_bad_row}")
        if self.tally.truncated:
            lines.append(f"  {self.tally.truncated:,} cut at cutoff_len.")
        if self.tally.fell_back:
            lines.append(
                f"  {self.tally.fell_back:,} have their tools or system message written as plain text, "
                "since the template has no form for them."
            )
        return "\n".join(lines)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in (*self.train, *self.evaluation):
            digest.update(row.ids.tobytes() + row.trained.tobytes())
        return digest.hexdigest()


def load_examples(options: DataOptions, tokenizer: Any, seed: int) -> Examples:
    template = choose_template(tokenizer, options.template)
    tally = Tally()
    train = _read(options.dataset, options.max_samples, options, template, tally)
    if options.eval_dataset:
        evaluation = _read(options.eval_dataset, None, options, template, tally)
    else:
        train, evaluation = _hold_out(train, options.val_size, seed)
    return Examples(train, evaluation, template.name, tally)


def _read(
    paths: Sequence[str], most: int | None, options: DataOptions, template: Template, tally: Tally
) -> list[Example]:
    examples: list[Example] = []
    for path in paths:
        kept, dropped = len(examples), tally.dropped.copy()
        unused_columns = {name.lower() for name in options.columns.values()}
        for place, record in islice(read_records(path), most):
            try:
                if example := _example(record, place, options, template, tally):
                    examples.append(example)
                unused_columns -= {name.strip().lower() for name in record}
            except BadRow as error:
                if not options.skip_bad_rows:
                    raise UserError(
                        f"{place}: {error}.\nWith --skip_bad_rows true, such rows are counted and skipped."
                    ) from None
                tally.dropped["bad row"] += 1
                tally.first_bad_row = tally.first_bad_row or f"{place}: {error}."
        if len(examples) == kept:
            reasons = ", ".join(f"{count} dropped ({reason})" for reason, count in (tally.dropped - dropped).items())
            raise UserError(
                f"No row is left of {path}: {reasons or 'it is empty'}. {tally.first_bad_row or ''}".strip()
            )
        if unused_columns:
            raise UserError(f"No row of {path} has the field {unused_columns.pop()!r}, which --columns names.")
    return examples


def _example(record: Any, place: Place, options: DataOptions, template: Template, tally: Tally) -> Example | None:
    conversation = to_conversation(record, options.columns, options.system)
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    if not any(answer["content"].strip() or "tool_calls" in answer for answer in answers[-1:]):
        tally.dropped["empty answer"] += 1
        return None
    encoded = template.encode(conversation, options.mask_history)
    trained = encoded.trained[: options.cutoff_len] | options.train_on_prompt
    trained[0] = False
    if not trained.any():
        tally.dropped["no trained token within cutoff_len" if encoded.trained.any() else "no trained turn"] += 1
        return None
    tally.truncated += len(encoded.ids) > options.cutoff_len
    tally.fell_back += encoded.fell_back
    return Example(encoded.ids[: options.cutoff_len].copy(), trained, place)


def _hold_out(rows: list[Example], val_size: float, seed: int) -> tuple[list[Example], list[Example]]:
    count = int(val_size) if val_size >= 1 else math.ceil(round(val_size * len(rows), 9))
    if count >= len(rows):
        raise UserError(f"val_size {val_size:g} holds out {count} of {len(rows)} rows, and leaves none to train on.")
    held = set(np.random.RandomState(seed).permutation(len(rows))[:count].tolist())
    return [row for index, row in enumerate(rows) if index not in held], [rows[index] for index in sorted(held)]
