"""Saving a run whose step has failed, and saying truthfully what there is to go on from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardtune.callbacks.checkpoints import Keeper
from shardtune.console import warn
from shardtune.distributed.out_of_memory import is_out_of_memory
from shardtune.engine.passes import NotFinite
from shardtune.engine.trainer import Trainer
from shardtune.errors import Stopped, TrainingError, UserError


@contextmanager
def saving_the_last_good_step(trainer: Trainer[Any], keeper: Keeper | None) -> Iterator[None]:
    """A save that fails in turn must not hide the first error."""
    try:
        yield
    except Exception as error:
        if keeper and not isinstance(error, Stopped) and trainer.can_be_saved_after(error):
            try:
                keeper.save_after_a_failure()
            except (UserError, RuntimeError, MemoryError) as second:
                reason = "memory ran out" if is_out_of_memory(second) else str(second)
                warn(f"Step {keeper.step} could not be saved: {reason}")
        raise


@contextmanager
def advising(how_to_go_on: Callable[[], str]) -> Iterator[None]:
    """Ends the message of any error with where the run stands."""
    try:
        yield
    except (UserError, TrainingError) as error:
        way = "Mend those rows, or skip a training step like this with --skip_bad_rows true. "
        if "resume_from_checkpoint" not in str(error):
            error.args = (f"{error}\n{way * isinstance(error, NotFinite)}{how_to_go_on()}",)
        raise
    except Stopped:
        raise
    except Exception as error:
        error.add_note(how_to_go_on())
        raise
