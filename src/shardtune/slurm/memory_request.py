"""The `--mem` that `submit` gives sbatch. Clusters differ in what they accept, so sbatch is asked with --test-only."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

from shardtune.console import warn

_FLAGS = re.compile(r"--(mem|mem-per-cpu|mem-per-gpu|exclusive)(=.*)?")
_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU", "SBATCH_EXCLUSIVE")
_HOW = "To choose, give --sbatch_args=--mem=SIZE."


def is_chosen(sbatch_args: Sequence[str], environ: Mapping[str, str] = os.environ) -> bool:
    return any(map(_FLAGS.fullmatch, sbatch_args)) or any(name in environ for name in _VARIABLES)


def memory_flags(sbatch: Sequence[str], script: str, estimate: Callable[[], int | None]) -> list[str]:
    """`sbatch` is the command with its other flags. `estimate` gives a node's GiB, and is called only if they count."""

    def accepts(*flags: str) -> bool:
        if not shutil.which(sbatch[0]):  # the command is only printed, for a cluster that cannot be asked
            return True
        command = [*sbatch, *flags, "--test-only", script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode == 0

    if is_chosen(sbatch):
        return []
    if not accepts("--mem=1G"):  # nodes that declare no RealMemory have 1 MB, and some sites forbid the flag
        print("The job asks for no --mem, since `sbatch --test-only` refuses it even with 1 GiB.", file=sys.stderr)
        return []
    if (gib := estimate()) is None:
        return []
    if accepts(f"--mem={gib}G"):
        return [f"--mem={gib}G"]
    flags = ["--mem=0"] * accepts("--mem=0")
    warn(
        f"The job may need {gib:,} GiB on a node, with a margin, and SLURM has no such nodes for it. It asks for "
        f"{'all of their' if flags else 'the default'} memory, and may be killed for lack of more. {_HOW}"
    )
    return flags
