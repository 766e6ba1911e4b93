"""All that the loop knows of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from shardtune.packing.prefixes import Prefix

Row = TypeVar("Row")
Notes = NDArray[np.float64]


class Objective(ABC, Generic[Row]):
    """A step's loss is the sum of `loss` over its micro-batches, divided by the `count` of all its rows.

    The methods with an underscore serve the recipes' objectives, and are not a part of the Python API.
    """

    # `loss` leaves so many numbers about each of its rows in `_notes`. The loop collects them from all ranks.
    _note_size = 0
    _notes: Tensor
    _needs_starting_notes = False

    @abstractmethod
    def loss(self, model: nn.Module, rows: Sequence[Row]) -> Tensor:
        """The loss summed over one or more rows, which may choose the modules that it runs."""

    def count(self, rows: Sequence[Row]) -> float:
        """How many terms the summed loss of these rows has: trained tokens, rows or pairs."""
        return len(rows)

    def length(self, row: Row) -> int:
        """The row's size in tokens, for balancing ranks and filling micro-batches."""
        return 1

    def footprint(self, lengths: Sequence[int]) -> float:
        """How much of `micro_batch_tokens` rows of these lengths take in one forward pass."""
        return sum(lengths)

    def _prepared(self, row: Row, epoch: int, starting_notes: Notes | None) -> Row:
        """The row as `loss` and `count` get it. Every evaluation is epoch 1.

        With `_needs_starting_notes`, it comes with the notes that the run's starting weights gave for it.
        """
        return row

    def _figures(self, notes: Notes, is_evaluation: bool) -> dict[str, float]:
        """What to log beside the loss, from the notes of a whole step or evaluation."""
        return {}

    def _size(self, row: Row) -> int:
        """The tokens that are computed for a row on its own."""
        return self.length(row)

    def _prefixes(self, rows: Sequence[Row]) -> list[Prefix]:
        """The starts that `loss` computes once for all their rows in a micro-batch."""
        return []

    def _work(self, row: Row, start: int) -> float:
        """How long the row takes, if its first `start` tokens are a prefix that is computed already."""
        return self._size(row) - start

    def _runs_same_modules(self) -> bool:
        """Whether `loss` is known to do so for any rows. The ranks of ZeRO-3 then need not agree on each gather."""
        return False

    def _bytes_per_token(self) -> float | None:
        """The most that a token of a micro-batch holds until its backward pass, where that is known."""
        return None

    def place(self, row: Row) -> str | None:
        """Where the row came from, for error messages. Without it they give the row's index."""
        return None
