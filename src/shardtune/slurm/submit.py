"""`shardtune submit`: check a run where it is typed, then hand it to `slurm/train.sbatch`."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shardtune.assets import shipped_path
from shardtune.console import say
from shardtune.errors import UserError
from shardtune.options.command_line import asked_for_help, parse_options, take_flags
from shardtune.options.doctor import DoctorOptions
from shardtune.options.help_text import help_text
from shardtune.options.recipes import RecipeOptions
from shardtune.options.scripts import Script, inspect_script, shipped_recipes
from shardtune.options.submit import SubmitOptions
from shardtune.slurm.checks import host_gib, is_worth_submitting
from shardtune.slurm.memory_request import memory_flags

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

    if recipe is None:
        parse_options(DoctorOptions, flags)
    elif not is_worth_submitting(recipe, flags, options):
        print("Nothing was submitted.", file=sys.stderr)
        return
    sbatch, script = _sbatch(options), str(shipped_path("slurm/train.sbatch"))
    sbatch += memory_flags(sbatch, script, lambda: host_gib(recipe, flags, options))
    ranks_per_node = max(options.gpus_per_node, 1)
    settings = {"SHARDTUNE_PYTHON": sys.executable, "SHARDTUNE_RANKS_PER_NODE": str(ranks_per_node)}
    command = [*sbatch, script, *([str(recipe.path)] if recipe else ["-m", "shardtune", _DOCTOR]), *flags]
    if options.print:
        print(shlex.join(["env", *(f"{name}={value}" for name, value in settings.items()), *command]))
        return
    done = subprocess.run(command, env=os.environ | settings, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    said = done.stderr.decode(errors="replace")
    if done.returncode:
        raise UserError(f"sbatch did not accept the job.\n{said}".strip())
    sys.stderr.write(said)


def _take_recipe(arguments: Sequence[str]) -> tuple[Script | None, list[str]]:
    """The first word that is neither a flag nor its value: a recipe's name or its script's path. None is doctor."""
    recipes = shipped_recipes()
    for index, word in enumerate(arguments):
        before = arguments[index - 1] if index else ""
        is_switch = before == "--print" and (word in (*recipes, _DOCTOR) or word.endswith(".py"))
        if word.startswith("-") or (before.startswith("--") and "=" not in before and not is_switch):
            continue
        recipe = recipes.get(Path(word).stem)
        if word != _DOCTOR and os.path.isfile(word) and (not recipe or word.endswith(".py")):
            sys.path.insert(0, os.path.dirname(os.path.abspath(word)))  # as for `python FILE`
            recipe = inspect_script(Path(word).absolute())
        if word != _DOCTOR and not (recipe and issubclass(recipe.options, RecipeOptions)):
            raise UserError(
                f"{word} is not one of the recipes that train ({', '.join(recipes)}), or a file that passes a task to "
                'run_script. Submit any other script with sbatch "$(shardtune path slurm/train.sbatch)" SCRIPT.'
            )
        return recipe, [*arguments[:index], *arguments[index + 1 :]]
    raise UserError(f"Name a recipe ({', '.join(recipes)}) or doctor: shardtune submit --nodes 2 sft --config run.yaml")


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
