"""The distribution of the rows' lengths, and what each cutoff would cost."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from rich.table import Table

from shardtune.console import number_table
from shardtune.data.row_format import UNCUT
from shardtune.data.table import Rows
from shardtune.errors import UserError

_PERCENTILES = (50, 90, 95, 99, 100)
_TOLERATED = 0.01  # of the rows, not of the tokens: one freak row should not set the memory of the whole run


@dataclass(frozen=True)
class Bucket:
    below: int
    rows: int  # with this and all earlier buckets


@dataclass(frozen=True)
class Cutoff:
    cutoff_len: int
    rows_cut: int
    rows_dropped: int  # of those, the ones with no trained token left
    trained_tokens_lost: int


@dataclass(frozen=True)
class LengthFigures:
    rows: int
    tokens: int
    trained_tokens: int
    buckets: list[Bucket]
    percentiles: dict[str, int]
    cutoffs: list[Cutoff]
    recommended_cutoff_len: int

    @classmethod
    def of(cls, rows: Rows, interval: int, own_cutoff: int | None) -> Self:
        lengths = rows.full_lengths()
        edges, counts = np.unique((lengths // interval + 1) * interval, return_counts=True)
        powers = range(int(np.median(lengths) - 1).bit_length() - 1, int(lengths.max() - 1).bit_length() + 1)
        candidates = sorted({*(2 ** max(power, 1) for power in powers), *filter(None, [own_cutoff])})
        whole, *within = rows.trained_counts([UNCUT, *candidates])
        cutoffs = [
            Cutoff(length, int((lengths > length).sum()), int((left == 0).sum()), int((whole - left).sum()))
            for length, left in zip(candidates, within, strict=True)
        ]
        trained = int(whole.sum())
        return cls(
            len(lengths),
            int(lengths.sum()),
            trained,
            [Bucket(*pair) for pair in zip(edges.tolist(), np.cumsum(counts).tolist(), strict=True)],
            {str(share): int(np.percentile(lengths, share, method="inverted_cdf")) for share in _PERCENTILES},
            cutoffs,
            next(cut.cutoff_len for cut in cutoffs if cut.rows_cut <= _TOLERATED * len(lengths)),
        )

    def lines(self) -> list[str]:
        """In LLaMA-Factory's form."""
        return [f"{b.rows} ({b.rows / self.rows * 100:.2f}%) samples have length < {b.below}." for b in self.buckets]

    def table(self) -> Table:
        table = number_table("cutoff_len", "rows cut", "of them dropped", "trained tokens lost")
        for cut in self.cutoffs:
            table.add_row(
                str(cut.cutoff_len),
                f"{cut.rows_cut:,} ({cut.rows_cut / self.rows:.2%})",
                f"{cut.rows_dropped:,}",
                f"{cut.trained_tokens_lost:,} ({cut.trained_tokens_lost / self.trained_tokens:.2%})",
            )
        return table

    def describe_percentiles(self) -> str:
        return "Percentiles: " + ", ".join(f"{share}%: {length:,}" for share, length in self.percentiles.items()) + "."

    def advice(self) -> str:
        return (
            f"Recommended: cutoff_len {self.recommended_cutoff_len}, the lowest of these that cuts at most "
            f"{_TOLERATED:.0%} of the rows."
        )

    def save(self, path: str) -> None:
        """Replaces only an earlier report, since a slip could name the data."""
        text = json.dumps({"format_version": 1, "written_by": "length_cdf", **asdict(self)}, indent=2) + "\n"
        try:
            if Path(path).is_file() and Path(path).stat().st_size:
                with open(path, "rb") as file:
                    if b'"written_by": "length_cdf"' not in file.read(100):
                        raise UserError(f"{path} is not a report of length_cdf, and is left as it is.")
            Path(path).write_text(text, "utf-8")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from None

    def draw(self, rows: Rows, path: str) -> None:
        from matplotlib.figure import Figure

        lengths, figure = np.sort(rows.full_lengths()), Figure(figsize=(8, 6), layout="constrained")
        counts, shares = figure.subplots(2, sharex=True)
        counts.hist(lengths, bins=min(80, int(lengths[-1] - lengths[0]) + 1))
        counts.set(ylabel="rows", title=f"Lengths of {self.rows:,} rows")
        points = np.unique(np.linspace(0, self.rows - 1, 2000).astype(int))
        shares.step(lengths[points], (points + 1) / self.rows * 100, where="post")
        shares.set(xlabel="tokens", ylabel="% of rows up to this length", ylim=(0, 102))
        for axes in (counts, shares):
            axes.axvline(self.recommended_cutoff_len, color="tab:red", linestyle="--", label="recommended cutoff_len")
            axes.grid(alpha=0.3)
        shares.legend(loc="lower right")
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}.") from None
