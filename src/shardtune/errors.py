"""The errors that reach a user as a few lines and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """An option, a file or the launch is wrong. Recipes exit with status 2."""


class BadData(UserError):
    """The next step's rows cannot be used. All ranks raise it, between two steps, so the run can still be saved."""


class TrainingError(RuntimeError):
    """A run that started well cannot go on. Recipes exit with status 1."""


class StepFailed(TrainingError):
    """All ranks raise it before the step's update, so the run can still be saved."""


class RankFault(TrainingError):
    """One rank's own trouble, which the first rank will not report for it."""


class Stopped(Exception):
    """A run was asked to stop before its end. Recipes exit with `status`."""

    def __init__(self, text: str, status: int, requeues: bool = False) -> None:
        super().__init__(text)
        self.status, self.requeues = status, requeues


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence, with a leading space, that offers the known word nearest to `word`; empty if none is near."""
    near = get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{near[0]}?" if near else ""


def some_of(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = [f"and {len(texts) - most} more"] if len(texts) > most else []
    return separator.join(texts[:most] + more)


def counted(number: int, noun: str) -> str:
    """Such as "1 rank" or "4,096 ranks"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_line(error: BaseException) -> str:
    """Of a library's error, short enough to stand inside a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160].rstrip(".")
