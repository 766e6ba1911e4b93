"""Saying, after an error, what there is to go on from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardtune.engine.passes import NotFinite
from shardtune.errors import Stopped, TrainingError, UserError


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
