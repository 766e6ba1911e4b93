"""`shardtune submit`: check a run where it is typed, then hand it to `slurm/train.sbatch`."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shardtune.assets import shipped_path, shipped_scripts
from shardtune.console import say, warn
from shardtune.distributed.host_memory import HostMemory, of_processes
from shardtune.errors import UserError
from shardtune.options.command_line import asked_for_help, parse_options, take_flags
from shardtune.options.doctor import DoctorOptions
from shardtune.options.help_text import help_text
from shardtune.options.output import RESUME_BY_DEFAULT
from shardtune.options.recipes import RECIPES
from shardtune.options.sharding import CHECK_FOR_GPUS, CHECK_FOR_RANKS, HOST_MEMORY_FILE, NOTHING_TO_SUBMIT
from shardtune.options.submit import SubmitOptions
from shardtune.slurm.memory_request import memory_flags

# A shell inside an allocation, or under a launcher, has these. The check is one process, whatever it is typed in.
_OF_A_RANK = ("SLURM_", "PMI_", "OMPI_", "RANK", "LOCAL_RANK", "WORLD_SIZE")
_CPUS_PER_GPU = 4  # left to itself, SLURM gives all of a node's ranks one CPU
_DOCTOR = "doctor"


def submit(arguments: Sequence[str]) -> None:
    """shardtune submit [these options] RECIPE [its options]: check the options and the data, then queue the run.

    With `doctor` in place of a recipe, the job checks the nodes that it gets.
    """
    if language := asked_for_help(arguments):
        say(help_text(inspect.getdoc(submit) or "", SubmitOptions, language, has_config=False))
        return
    recipe, rest = _take_recipe(arguments)
    own, flags = take_flags(rest, SubmitOptions)
    options = parse_options(SubmitOptions, own)
    if not options.print and not any(re.match("--dry[_-]run", word) for word in flags) and not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Submit on a login node, or give --print true to see the command.")

    if recipe:
        _check(recipe, flags, options)
    else:
        parse_options(DoctorOptions, flags)
    sbatch, script = _sbatch(options), str(shipped_path("slurm/train.sbatch"))
    sbatch += memory_flags(sbatch, script, lambda: _host_gib(recipe, flags, options))
    ranks_per_node = max(options.gpus_per_node, 1)
    settings = {"SHARDTUNE_PYTHON": sys.executable, "SHARDTUNE_RANKS_PER_NODE": str(ranks_per_node)}
    command = [*sbatch, script, *([str(recipe)] if recipe else ["-m", "shardtune", _DOCTOR]), *flags]
    if options.print:
        print(shlex.join(["env", *(f"{name}={value}" for name, value in settings.items()), *command]))
        return
    done = subprocess.run(command, env=os.environ | settings, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = done.stderr.decode(errors="replace")
    if done.returncode:
        raise UserError(f"sbatch did not accept the job.\n{said}".strip())
    sys.stderr.write(said)


def _take_recipe(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """The first word that is neither a flag nor its value: a recipe's name or its script's path. None is doctor."""
    recipes = {name: path for name, path in shipped_scripts("train").items() if name in RECIPES}
    for index, word in enumerate(arguments):
        before = arguments[index - 1] if index else ""
        is_switch = before == "--print" and (word in (*recipes, _DOCTOR) or word.endswith(".py"))
        if word.startswith("-") or (before.startswith("--") and "=" not in before and not is_switch):
            continue
        recipe = recipes.get(Path(word).stem)
        is_ours = recipe and not (os.path.isfile(word) and Path(word).read_bytes() != recipe.read_bytes())
        if not is_ours and word != _DOCTOR:
            raise UserError(
                f"{word} is not one of the recipes that train: {', '.join(recipes)}. Submit a script of your own with "
                'sbatch "$(shardtune path slurm/train.sbatch)" SCRIPT.'
            )
        return recipe, [*arguments[:index], *arguments[index + 1 :]]
    raise UserError(f"Name a recipe ({', '.join(recipes)}) or doctor: shardtune submit --nodes 2 sft --config run.yaml")


def _standing_in(options: SubmitOptions) -> dict[str, str]:
    """The environment in which one process stands in for the job's ranks."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_A_RANK)}
    ranks = options.nodes * max(options.gpus_per_node, 1)
    environment |= {CHECK_FOR_RANKS: str(ranks), CHECK_FOR_GPUS: str(options.gpus_per_node)}
    return environment | {RESUME_BY_DEFAULT: "1", "ACCELERATE_USE_CPU": "true"}


def _check(recipe: Path, flags: Sequence[str], options: SubmitOptions) -> None:
    """Run the recipe up to where it would load its model. What it says goes to standard error."""
    done = subprocess.run([sys.executable, recipe, *flags], env=_standing_in(options), stdout=2, check=False)
    if done.returncode:
        print("Nothing was submitted.", file=sys.stderr)
        status = done.returncode if done.returncode > 0 else 128 - done.returncode
        raise SystemExit(0 if status == NOTHING_TO_SUBMIT else status)


def _host_gib(recipe: Path | None, flags: Sequence[str], options: SubmitOptions) -> int | None:
    """Of a node, from a dry run. That is silent, since the check has given its warnings."""
    if recipe is None:
        return of_processes(options.gpus_per_node).gib_to_ask
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "host_memory.json")
        environment = _standing_in(options) | {HOST_MEMORY_FILE: str(file)}
        subprocess.run([sys.executable, recipe, *flags, "--dry_run=true"], env=environment, capture_output=True)
        if file.exists():
            gib = HostMemory.read(file).gib_to_ask
            print(f"The job needs up to {gib:,} GiB of host memory on a node.", file=sys.stderr)
            return gib
    warn(
        "The dry run that estimates the host memory failed, and the job may fail in the same way: add --dry_run true "
        "to see why. The job gets the cluster's default memory, unless you give --sbatch_args=--mem=SIZE."
    )
    return None


def _sbatch(options: SubmitOptions) -> list[str]:
    names_cpus = any(word.startswith(("-c", "--cpus-per-", "--exclusive")) for word in options.sbatch_args)
    flags = {
        "nodes": options.nodes,
        "gpus-per-node": f"{options.gpu_type}:{options.gpus_per_node}" if options.gpu_type else options.gpus_per_node,
        "cpus-per-task": 0 if names_cpus else _CPUS_PER_GPU * options.gpus_per_node,
        "time": options.time,
        "signal": f"B:USR1@{options.warning}",
        "partition": options.partition,
        "account": options.account,
    }
    return ["sbatch", *(f"--{name}={value}" for name, value in flags.items() if value), *options.sbatch_args]
