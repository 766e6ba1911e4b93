"""Starting a recipe's run. Imports no torch, so that a wrong option or folder is refused at once."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import resolve_sharding
from shardtune.options.submission import NothingToTrain
from shardtune.output.folder import RunFolder

if TYPE_CHECKING:
    from shardtune.run.context import Run


@contextmanager
def start_run(task: Any, options: RecipeOptions) -> Iterator["Run"]:
    """Holds `output_dir` until the block ends. That is early, and with no error, in a dry run or a finished one."""
    if not isinstance(options, task.options):
        options = task.options(**options.model_dump(exclude_unset=True, exclude={"recipe"}))
    options, sharding = resolve_sharding(options)
    folder = RunFolder(options)
    from shardtune.run.context import Run

    with ExitStack() as stack, suppress(NothingToTrain):
        yield Run(copy.copy(task), options, sharding, folder, stack)
