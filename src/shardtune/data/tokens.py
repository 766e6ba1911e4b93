"""Tokenising many texts, or a very long one, in bounded memory.

A Rust tokenizer needs over 100 bytes for each character that it is given, and aborts the process if it cannot get them.
So short texts go to it in groups, and a long one in overlapping pieces that are joined where their tokens agree.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers.models import BPE

from shardtune.data.records import BadRow
from shardtune.data.tokenizer import rust_tokenizer

PIECE = 250_000  # characters in one call of the tokenizer
_LONGEST_PIECE = 2_000_000
_OVERLAP = 4000  # its first and last quarter are not compared, since a cut changes the tokens beside it
_END_OF_A_WORD = re.compile(r"\w\W")

Ids = NDArray[np.int32]
T = TypeVar("T")


class Tokens(NamedTuple):
    """Consecutive tokens of a text, with the character at which each starts and ends."""

    ids: Ids
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def starting_in(self, start: int, end: float = np.inf) -> "Tokens":
        chosen = (self.starts >= start) & (self.starts < end)
        return Tokens(self.ids[chosen], self.starts[chosen], self.ends[chosen])

    def within(self, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        """Whether each token has a character in one of the spans."""
        starts, ends = np.array([(-1, -1), *sorted(spans)]).T
        reach = np.maximum.accumulate(ends)[
            starts.searchsorted(self.ends) - 1
        ]  # of the spans that start before its end
        # Some tokenizers trim spaces off a token's offsets, which leaves a token of spaces no width.
        found: NDArray[np.bool_] = (self.starts < reach) | (self.ends == reach)
        return found


def in_groups(
    items: Iterable[T], size_of: Callable[[T], int], most_size: int, most_items: int = 0
) -> Iterator[list[T]]:
    """Consecutive items whose sizes add up to at most `most_size`. A larger item is a group of its own."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and (total + size > most_size or len(group) == most_items):
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def token_ids(tokenizer: Any, texts: Iterable[str]) -> list[Ids]:
    """Of each text alone, with no special token added. May raise `BadRow`."""
    if not tokenizer.is_fast:
        return [np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32) for text in texts]
    rust, found = rust_tokenizer(tokenizer), []
    for group in in_groups(texts, len, PIECE):
        if len(group[0]) > PIECE:
            found.append(np.concatenate([piece.ids for piece in _pieces(rust, group[0])]))
        else:
            found += [np.array(own.ids, np.int32) for own in rust.encode_batch_fast(group, add_special_tokens=False)]
    return found


def located_tokens(tokenizer: Any, texts: Iterable[str]) -> Iterator[Iterable[Tokens]]:
    """As `token_ids`, for a fast tokenizer: each text's tokens with their places, in one piece or more."""
    rust = rust_tokenizer(tokenizer)
    for group in in_groups(texts, len, PIECE):
        if len(group[0]) > PIECE:
            yield _pieces(rust, group[0])
        else:
            yield from ([_located(own)] for own in rust.encode_batch(group, add_special_tokens=False))


def _located(encoding: Any, shift: int = 0) -> Tokens:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64) + shift
    return Tokens(np.array(encoding.ids, np.int32), offsets[::2], offsets[1::2])


def _pieces(rust: Any, text: str) -> Iterator[Tokens]:
    def encode(start: int, end: int) -> Tokens:
        return _located(rust.encode(text[start:end], add_special_tokens=False), start)

    start, end, done = 0, PIECE, 0  # the current piece, and the character before which all tokens have been given
    current = encode(start, end)
    while end < len(text):
        # Beginning at a token keeps the two in step through a run of digits, or of one letter.
        restart = int(current.starts[current.starts <= end - _OVERLAP].max(initial=start))
        following = encode(restart, restart + PIECE)
        seam = end - _OVERLAP * 3 // 4, end - _OVERLAP // 4
        ours, theirs = current.starting_in(*seam), following.starting_in(*seam)
        # Inside a word two pieces can agree and both be wrong, as Unigram's do. BPE merges neighbours only.
        is_longest = end - start >= _LONGEST_PIECE
        can_join = _END_OF_A_WORD.search(text, *seam) or (is_longest and isinstance(rust.model, BPE))
        if can_join and len(ours.ids) and restart + PIECE > end and np.array_equal(ours, theirs):
            yield current.starting_in(done, seam[0])
            current, start, end, done = following, restart, restart + PIECE, seam[0]
        elif not is_longest:
            end += end - start
            current = encode(start, end)
        else:
            raise BadRow(f"it has {_LONGEST_PIECE:,} characters in a row that the tokenizer cannot take in parts")
    yield current.starting_in(done)
