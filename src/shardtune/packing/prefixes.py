"""Finding the tree of prefixes that rows have in common, and laying the rows out so that each prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
# Each branch point costs a call of attention. One that comes a few tokens after the last is left out if it saves less
# than a small share of the tree, for as long as all those together stay below a larger share.
_FEW_TOKENS, _SMALL_SHARE, _MOST_LEFT_OUT = 16, 1 / 64, 1 / 12


@dataclass(frozen=True)
class Prefix:
    """Prefixes nest: the rows of two are either apart, or those of the longer are among those of the shorter."""

    length: int
    rows: tuple[int, ...]


def shared_prefixes(rows: Sequence[Ids], longest_row: float = np.inf) -> list[Prefix]:
    """At every depth. A row may be all prefix. One that is longer than `longest_row` shares nothing."""
    order = sorted(
        (index for index, row in enumerate(rows) if len(row) <= longest_row), key=lambda i: rows[i].tobytes()
    )
    common = [common_start(rows[a], rows[b]) for a, b in pairwise(order)]
    # Sorted neighbours with a start in common form a run, and runs nest.
    found, runs = [], [(0, 0)]  # those that are open: their common tokens, and their first row
    for end, length in enumerate([*common, 0], 1):
        start = end - 1
        while runs[-1][0] > length:
            own, start = runs.pop()
            found.append((own, own - max(runs[-1][0], length), start, end))
        if runs[-1][0] < length:
            runs.append((length, start))
    runs_found = np.array(found, np.int64).reshape(-1, 4)
    _, added, starts, ends = runs_found.T
    kept = _worth_a_branch(added, added * (ends - starts - 1), sum(map(len, rows)) - sum(common))
    return [Prefix(length, tuple(order[start:end])) for length, _, start, end in runs_found[kept].tolist()]


def _worth_a_branch(added: NDArray[np.int64], saved: NDArray[np.int64], tree_size: int) -> NDArray[np.bool_]:
    """For prefixes that add so many tokens to the one that encloses them, and by those save at most so many."""
    slight = np.flatnonzero((added < _FEW_TOKENS) & (saved < max(_FEW_TOKENS, _SMALL_SHARE * tree_size)))
    slight = slight[saved[slight].argsort(kind="stable")]
    kept = np.ones(len(added), bool)
    kept[slight[saved[slight].cumsum() <= _MOST_LEFT_OUT * tree_size]] = False
    return kept


def common_start(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).tobytes().find(1)
    return length if differs < 0 else differs


class Tree:
    """Prefixes as numbered nodes. Node 0 is the empty prefix, and a node's number is above its parent's."""

    def __init__(self, rows: int, prefixes: Sequence[Prefix]) -> None:
        self.prefixes = [Prefix(0, ()), *sorted(prefixes, key=attrgetter("length"))]
        self.lengths, self.parents = [prefix.length for prefix in self.prefixes], [0]
        deepest = np.zeros(rows, np.int64)
        for node, prefix in enumerate(self.prefixes[1:], 1):
            self.parents.append(int(deepest[prefix.rows[0]]))
            deepest.put(prefix.rows, node)
        self.node_of: list[int] = deepest.tolist()  # each row's longest prefix

    def common(self, first: int, second: int) -> int:
        """The longest prefix of two nodes."""
        while first != second:
            first, second = (self.parents[first], second) if first > second else (first, self.parents[second])
        return first

    def in_order(self, of_rows: Sequence[float], of_nodes: Sequence[float]) -> list[int]:
        """The rows depth first, the largest subtree first. The sizes are of whole rows and whole prefixes.

        A row then has no more in common with any earlier one than with the one just before it.
        """
        if not self.parents[1:]:
            return sorted(range(len(of_rows)), key=of_rows.__getitem__, reverse=True)
        rows = len(of_rows)  # rows and nodes are numbered together here, the rows first
        owners = [*self.node_of, *self.parents]
        sizes = [size - of_nodes[owner] for size, owner in zip([*of_rows, *of_nodes], owners, strict=True)]
        children: list[list[int]] = [[] for _ in self.parents]
        for item in (*range(rows), *range(len(owners) - 1, rows, -1)):
            sizes[rows + owners[item]] += sizes[item]
            children[owners[item]].append(item)
        order, waiting = [], [rows]
        while waiting:
            if (item := waiting.pop()) < rows:
                order.append(item)
            else:
                waiting += sorted(sorted(children[item - rows], reverse=True), key=sizes.__getitem__)
        return order


def saved_tokens(rows: int, prefixes: Sequence[Prefix]) -> int:
    tree = Tree(rows, prefixes)
    nodes = zip(tree.prefixes, tree.parents, strict=True)
    return sum((prefix.length - tree.lengths[parent]) * (len(prefix.rows) - 1) for prefix, parent in nodes)


@dataclass(frozen=True)
class Packed:
    """The tokens of a tree, depth first. Each row is one piece: what it adds to the row before it."""

    ids: Ids
    positions: NDArray[np.int64]
    places: list[NDArray[np.int64]]  # for each row, where each of its tokens stands
    pieces: list[tuple[int, int]]  # the position of the first token in its row, and the length, which is never 0


def pack(rows: Sequence[Ids], prefixes: Sequence[Prefix], multiple: int = 1) -> Packed:
    """A piece that belongs to no row fills the tokens up to a `multiple`."""
    tree, places = Tree(len(rows), prefixes), [np.empty(0, np.int64)] * len(rows)
    ids, positions, pieces, at, held, before = [], [], [], 0, 0, places[0]
    for index in tree.in_order([*map(len, rows)], tree.lengths) if prefixes else range(len(rows)):
        shared, held = tree.lengths[tree.common(held, tree.node_of[index])], tree.node_of[index]
        ids.append(own := rows[index][shared:])
        positions.append(np.arange(shared, shared + len(own)))
        before = places[index] = np.concatenate([before[:shared], np.arange(at, at := at + len(own))])
        pieces.append((shared, len(own)))
    missing = -at % multiple
    ids.append(np.full(missing, rows[0][0]))
    positions.append(np.zeros(missing, np.int64))  # the largest position can decide the rotary frequencies
    pieces.append((0, missing))
    return Packed(np.concatenate(ids), np.concatenate(positions), places, [piece for piece in pieces if piece[1]])
