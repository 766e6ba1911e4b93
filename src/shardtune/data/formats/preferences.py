"""The row format of DPO: one prompt with a chosen and a rejected answer, stored as two conversations end to end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardtune.data.chat.fallback import tools_as_text
from shardtune.data.chat.messages import DOCUMENT, Conversation
from shardtune.data.formats.chat_format import ChatFormat
from shardtune.data.layouts.layout import Layout
from shardtune.data.layouts.pairs import PAIR_FIELDS, Pair, to_pair
from shardtune.data.records import BadRow
from shardtune.data.row_format import Encoded
from shardtune.options.data import DataOptions
from shardtune.packing.images import token_keys
from shardtune.packing.prefixes import common_start


class Preferences(ChatFormat[Pair]):
    candidates = PAIR_FIELDS
    sequences_per_row = 2

    def __init__(self, tokenizer: Any, options: DataOptions) -> None:
        super().__init__(tokenizer, options)
        self._cutoff = options.cutoff_len

    @property
    def digest(self) -> str:
        return f"preferences {self._template.digest} {self._cutoff}"

    def describe(self) -> str:
        return f"Each row is a pair. {self._describe_template()}"

    def read(self, record: Any, layout: Layout) -> Pair:
        return self._with_unread_settings(to_pair(record, layout))

    def conversation(self, reading: Pair) -> Conversation:
        return reading.sides[0]

    def encode(self, readings: Sequence[Pair]) -> list[list[Encoded] | BadRow]:
        template = self._template
        pairs = [template.with_one_prompt(pair.sides) for pair in readings]
        sides = template.encode_many([side for pair in pairs for side in pair], False)
        rows: list[list[Encoded] | BadRow] = []
        for pair, chosen, rejected in zip(pairs, sides[::2], sides[1::2], strict=True):
            if isinstance(chosen, Encoded) and isinstance(rejected, Encoded) and chosen.fell_back != rejected.fell_back:
                plain = template.encode_many([*map(tools_as_text, pair)], False)  # or the prompts would differ
                chosen, rejected = (replace(one, fell_back=True) if isinstance(one, Encoded) else one for one in plain)
            if isinstance(chosen, Encoded) and isinstance(rejected, Encoded):
                rows.append([self._joined(chosen, rejected, pair[0].messages[0]["role"] == DOCUMENT)])
            else:
                rows.append(next(side for side in (chosen, rejected) if isinstance(side, BadRow)))
        return rows

    def _joined(self, chosen: Encoded, rejected: Encoded, are_documents: bool) -> Encoded:
        sides = [side.cut_at(self._cutoff) for side in (chosen, rejected)]
        ids, trained, images = [one.ids for one in sides], [one.trained for one in sides], [one.images for one in sides]
        for mask in trained:
            mask[: max(common_start(*ids) * are_documents, 1)] = False
        longest = max(len(chosen.ids), len(rejected.ids))
        if _are_equal(*sides) and any(mask.any() for mask in (chosen.trained, rejected.trained)):
            if _are_equal(chosen, rejected):
                return Encoded.dropped("the two answers are the same")
            return Encoded.dropped("no difference within cutoff_len", longest)
        if not all(mask.any() for mask in trained):
            return Encoded.dropped("no trained token within cutoff_len", longest)
        fell_back, remarks = (
            chosen.fell_back or rejected.fell_back,
            (*dict.fromkeys(chosen.remarks + rejected.remarks),),
        )
        joined = np.concatenate(ids), np.concatenate(trained)
        is_cut = longest > self._cutoff
        return Encoded(*joined, fell_back, is_cut, split=len(ids[0]), remarks=remarks, images=images[0] + images[1])


def _are_equal(one: Encoded, other: Encoded) -> bool:
    return np.array_equal(token_keys(one.ids, one.images), token_keys(other.ids, other.images))
