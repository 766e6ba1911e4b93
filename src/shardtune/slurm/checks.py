"""What `submit` asks of a recipe before it queues the job. The recipe is called here, and loads no weights."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from unittest import mock

from shardtune.console import warn
from shardtune.distributed.host_memory import of_processes
from shardtune.errors import UserError
from shardtune.options.command_line import parse_options
from shardtune.options.output import RESUME_BY_DEFAULT
from shardtune.options.scripts import Script
from shardtune.options.submission import Submission, standing_in
from shardtune.options.submit import SubmitOptions

# A shell inside an allocation, or under a launcher, has these. The check is one process, whatever it is typed in.
_OF_A_RANK = ("SLURM_", "PMI_", "OMPI_", "RANK", "LOCAL_RANK", "WORLD_SIZE")


def _call(recipe: Script, flags: Sequence[str], job: SubmitOptions) -> Submission:
    """The job inherits this process's environment, so that is put back afterwards."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_RANK)}
    environment |= {RESUME_BY_DEFAULT: "1", "ACCELERATE_USE_CPU": "true"}
    submission = Submission(job.nodes, job.gpus_per_node)
    with mock.patch.dict(os.environ, environment, clear=True), standing_in(submission):
        recipe.function(parse_options(recipe.options, flags))
    return submission


def is_worth_submitting(recipe: Script, flags: Sequence[str], job: SubmitOptions) -> bool:
    """Check the options, the data and any checkpoint. False for a run that has finished, and for a dry run."""
    try:
        with redirect_stdout(sys.stderr):
            found = _call(recipe, flags, job)
    except UserError as error:
        raise UserError(f"{error}\nNothing was submitted.") from None
    return not found.is_finished and found.host_gib is None


def host_gib(recipe: Script | None, flags: Sequence[str], job: SubmitOptions) -> int | None:
    """The memory of a node, from a dry run. That is silent, since the check has given its warnings."""
    if recipe is None:
        return of_processes(job.gpus_per_node).gib_to_ask
    gib = None
    with suppress(Exception), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        gib = _call(recipe, [*flags, "--dry_run=true"], job).host_gib
    if gib:
        print(f"The job needs up to {gib:,} GiB of host memory on a node.", file=sys.stderr)
    else:
        warn(
            "The dry run that estimates the host memory failed, and the job may fail in the same way: add --dry_run "
            "true to see why. The job gets the cluster's default memory, unless you give --sbatch_args=--mem=SIZE."
        )
    return gib
