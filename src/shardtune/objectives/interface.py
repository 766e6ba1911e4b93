"""All that the training loop knows of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from shardtune.errors import UserError
from shardtune.model.fast.token_split import SequenceGroup
from shardtune.packing.prefixes import Prefix, saved_tokens

Row = TypeVar("Row")
Loss = Tensor | tuple[Tensor, Mapping[str, Any]]  # the summed loss, alone or with a value per row for each statistic
Statistics = Mapping[str, NDArray[np.float64]]


class Objective(ABC, Generic[Row]):
    """A step's loss is the sum of `loss` over its micro-batches, divided by the `count` of all its rows."""

    row_statistics: tuple[str, ...] = ()  # the names of the per-row statistics that `loss` returns
    needs_reference = False  # whether `prepare_row` needs each row's statistics under the starting weights
    needs_probes = False  # whether a row's loss depends on its whole step, through `probes` and `prepare_step`
    frozen_models: Sequence[nn.Module] = ()  # further models that `loss` runs, to be placed and sharded like the model
    may_train_nothing = False  # whether a step's rows may reach no trained weight, as text does not reach a tower
    prefetches = False  # whether it wants `prefetch` to be called

    @abstractmethod
    def loss(self, model: nn.Module, rows: Sequence[Row]) -> Loss:
        """The loss summed over one or more rows, which may choose the modules that it runs."""

    def count(self, rows: Sequence[Row]) -> float:
        """How many terms the summed loss of these rows has: trained tokens, rows or pairs."""
        return len(rows)

    def step_metrics(self, statistics: Statistics, is_evaluation: bool) -> dict[str, float]:
        """What to log beside the loss, from the statistics of all rows of a step or an evaluation."""
        return {name: float(values.mean()) for name, values in statistics.items()}

    def prepare_row(self, row: Row, epoch: int, reference: Mapping[str, float]) -> Row:
        """The row as `loss` and `count` get it in this epoch. Every evaluation is epoch 1."""
        return row

    def probes(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Rows to measure before a step with these, without a gradient. There may be up to one for each."""
        return ()

    def prepare_step(self, rows: Sequence[Row], probed: Statistics, reference: Statistics) -> Sequence[Row]:
        """The step's prepared rows as `loss` gets them, from its probes' statistics now and under the reference."""
        return rows

    def place(self, row: Row) -> str | None:
        """Where the row came from, for error messages. Without it they give the row's index."""
        return None

    # The other methods change the speed and the memory, and never the gradient.

    def length(self, row: Row) -> int:
        """The row's size in tokens, as it is logged."""
        return 1

    def computed_tokens(self, row: Row) -> int:
        """The tokens that go through the model for this row alone. Micro-batches are filled by these."""
        return self.length(row)

    def footprint(self, lengths: Sequence[int]) -> float:
        """How much of `micro_batch_tokens` rows with these computed tokens take in one forward pass."""
        return sum(lengths)

    def shared_prefixes(self, rows: Sequence[Row]) -> list[Prefix]:
        """The starts that `loss` computes once for all their rows in a micro-batch."""
        return []

    def computed_together(self, rows: Sequence[Row]) -> int:
        """The tokens that go through the model for a micro-batch, as they are reported."""
        return sum(map(self.computed_tokens, rows)) - saved_tokens(len(rows), self.shared_prefixes(rows))

    def row_cost(self, row: Row, tokens: int, shared: int) -> float:
        """The row's time in any unit, to balance the ranks. The first `shared` of its computed tokens cost nothing."""
        return tokens - shared

    def extra_tokens(self, row: Row, within: int | None = None) -> int:
        """Other memory that the row holds until the backward pass, in tokens: all, or that of its first so many."""
        return 0

    def prefetch(self, batches: Sequence[Sequence[Row]]) -> None:
        """Before each pass: this rank's rows for it, and those of its later micro-batches as far as they are known."""

    def runs_same_modules(self) -> bool:
        """Whether `loss` does so for any rows. The ranks of ZeRO-3 then need not agree on each gather."""
        return False

    def split_tokens(self, group: SequenceGroup) -> None:
        """For `sequence_parallel_size`. All ranks of the group get the same rows, and each returns their whole loss."""
        raise UserError(f"sequence_parallel_size cannot be honoured: {type(self).__name__} does not split its rows.")

    def bytes_per_token(self) -> float | None:
        """The memory that a token holds until the backward pass, if known. It sizes micro-batches on a GPU."""
        return None
