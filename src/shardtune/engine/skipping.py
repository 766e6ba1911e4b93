"""Which steps that are not finite are skipped, and which end the run."""

from shardtune.console import warn
from shardtune.engine.passes import NotFinite
from shardtune.errors import StepFailed
from shardtune.optim.loss_scale import LossScale

_MOST_IN_A_ROW = 20  # after so many, it is the weights that have diverged, and the rows are not to blame


class Skipping:
    """`is_asked` is `skip_bad_rows`. Under fp16, a gradient that overflows is skipped without it."""

    def __init__(self, scale: LossScale | None, is_asked: bool) -> None:
        self._scale, self.is_asked, self._in_a_row = scale, is_asked, 0

    def absorbs_overflow(self) -> bool:
        return bool(self._scale and self._scale.after_overflow())

    def skip_or_raise(self, error: NotFinite) -> None:
        if not self.is_asked:
            raise error
        self._in_a_row += 1
        if self._in_a_row > _MOST_IN_A_ROW:
            raise StepFailed(
                f"{error}\nThe {_MOST_IN_A_ROW} steps before it were skipped as well, so the weights have probably "
                "diverged. Start a new run with a lower learning_rate."
            )
        warn(f"{error}\nThe step is skipped (skip_bad_rows).")

    def after_clean_step(self) -> None:
        self._in_a_row = 0
        if self._scale:
            self._scale.after_clean_step()
