"""The commands that the page runs or shows. Each is a list of words, and none passes through a shell."""

import base64
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardtune.assets import shipped_path
from shardtune.errors import UserError
from shardtune.webui.form import Setup, as_flags

_SHARDTUNE = (sys.executable, "-m", "shardtune")
_ERROR = re.compile(r"^(sbatch: )?error( on rank \d+)?: ", re.MULTILINE)
_LAUNCHERS_LINE = re.compile(r"\n(?:\[?[WE]\d{4} |\[rank\d+\]|Traceback |srun: |slurmstepd)")


def has_gpus() -> bool:
    return bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _topology() -> str:
    return str(shipped_path(f"launch/{'multi_gpu' if has_gpus() else 'cpu'}.yaml"))


def shown_command(setup: Setup) -> list[str]:
    """For the user's own terminal."""
    if setup.launcher.launcher == "slurm":
        return ["shardtune", "submit", setup.recipe, *as_flags(setup.slurm), *setup.flags()]
    if (ranks := setup.launcher.num_processes) == 1:
        return ["shardtune", setup.recipe, *setup.flags()]
    launch = ["accelerate", "launch", "--config_file", _topology(), "--num_processes", str(ranks)]
    return [*launch, "-m", "shardtune", setup.recipe, *setup.flags()]


def local_command(setup: Setup, flags: Sequence[str]) -> list[str]:
    if (ranks := setup.launcher.num_processes) == 1:
        return [*_SHARDTUNE, setup.recipe, *flags]
    with socket.create_server(("127.0.0.1", 0)) as probe:  # the usual port may be another user's
        port = probe.getsockname()[1]
    launch = ["--config_file", _topology(), "--num_processes", str(ranks), "--main_process_port", str(port)]
    return [sys.executable, "-m", "accelerate.commands.launch", *launch, "-m", "shardtune", setup.recipe, *flags]


def submit_command(setup: Setup, flags: Sequence[str], log: Path) -> list[str]:
    output = shlex.quote(f"--output={str(log).replace('%', '%%')}")
    slurm = setup.slurm | {"sbatch_args": f"{setup.slurm.get('sbatch_args', '')} {output}"}
    return [*_SHARDTUNE, "submit", setup.recipe, *as_flags(slurm), *flags]


def finish(words: Sequence[str], environment: Mapping[str, str], folder: str | None = None) -> tuple[str, str]:
    """What the command prints, and what it says on the side. Its refusal is raised."""
    done = subprocess.run(
        words,
        env={**environment, "PYTHONUTF8": "1"},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    out, said = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if done.returncode:
        raise UserError(first_error(said) or said[-2000:] or f"{words[0]} ended with status {done.returncode}.")
    return out, said


def first_error(log: str) -> str:
    """Without what the launcher then says of its ranks."""
    if not (found := _ERROR.search(log)):
        return ""
    return _LAUNCHERS_LINE.split(log[found.start() :])[0][:2000].removeprefix("error: ").strip()


class Tools:
    """Options reach them in a private file, since a machine's other users can read command lines."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def _run(self, name: str, setup: Setup, *flags: str) -> tuple[str, str]:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as config:
            config.write(setup.yaml())
            config.flush()
            return finish([*_SHARDTUNE, name, f"--config={config.name}", *flags], self._environment)

    def preview(self, setup: Setup) -> tuple[str, str, str]:
        """The data's findings and samples, the table of cutoffs, and the plot of the lengths as a PNG in base 64."""
        replace(setup, options={"output_dir": "unused"} | setup.options).checked()
        findings, _ = self._run("check_data", setup)
        with tempfile.TemporaryDirectory() as folder:
            _, said = self._run("length_cdf", setup, f"--plot={folder}/lengths.png")
            plot = base64.b64encode(Path(folder, "lengths.png").read_bytes()).decode()
        return findings, said[said.index("Percentiles") : said.rindex("Saved the plot")], plot

    def dry_run(self, setup: Setup) -> str:
        setup.checked()
        if setup.launcher.launcher == "slurm":
            cluster = {"nodes": "1", "gpus_per_node": "0"} | setup.launch
        else:
            ranks = str(setup.launcher.num_processes)
            cluster = setup.launch | (
                {"gpus_per_node": ranks} if has_gpus() else {"nodes": ranks, "gpus_per_node": "0"}
            )
        plan = {name: text for name, text in cluster.items() if name in ("nodes", "gpus_per_node", "gpu_memory")}
        says_how_to_start = "resume_from_checkpoint" in setup.options or "overwrite_output_dir" in setup.options
        if setup.launcher.launcher == "slurm" and not says_how_to_start:
            plan["resume_from_checkpoint"] = "auto"  # as the job would
        out, said = self._run(setup.recipe, setup, "--dry_run=true", *as_flags(plan))
        return "".join(line for line in said.splitlines(keepends=True) if line.startswith("warning: ")) + out
