"""Finding out what a recipe's script would run, without running that: for `submit`, the tools and the web form."""

import runpy
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shardtune.assets import shipped_scripts
from shardtune.options.fields import Options

_inspected = ContextVar[Path | None]("inspected", default=None)


@dataclass(frozen=True)
class Script:
    """What a file passes to `run_script`. It has no task if it passes an options class."""

    path: Path
    function: Callable[[Any], None]
    options: type[Options]
    task: Any


class _Found(BaseException):
    pass


def hand_over(function: Callable[[Any], None], options: type[Options], task: Any) -> None:
    """For `run_script`. Under `inspect_script`, it ends the script."""
    if path := _inspected.get():
        raise _Found(Script(path, function, options, task))


def inspect_script(path: Path) -> Script | None:
    """Run the file up to its `run_script`. A file that does not mention that function is not run."""
    if b"run_script" not in path.read_bytes():
        return None
    token = _inspected.set(path)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except _Found as found:
        script: Script = found.args[0]
        return script
    finally:
        _inspected.reset(token)
    return None


@cache
def shipped_recipes() -> dict[str, Script]:
    """The scripts in `train/` that have a task, by its name, with the usual one first."""
    scripts = map(inspect_script, sorted(shipped_scripts("train").values(), key=lambda path: path.stem != "sft"))
    return {script.task.name: script for script in scripts if script and script.task}
