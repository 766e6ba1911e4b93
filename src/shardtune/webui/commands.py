"""The commands that the page runs or shows. Each is a list of words, and none passes through a shell."""

import base64
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtune.assets import shipped_path
from shardtune.console import EVENTS_FILE
from shardtune.errors import UserError
from shardtune.output.history import read_json_lines, read_object
from shardtune.webui.form import Setup, as_flags

_SHARDTUNE = (sys.executable, "-m", "shardtune")


def has_gpus() -> bool:
    return bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def _topology() -> str:
    return str(shipped_path(f"launch/{'multi_gpu' if has_gpus() else 'cpu'}.yaml"))


def shown_command(setup: Setup) -> list[str]:
    """For the user's own terminal."""
    if setup.launcher.launcher == "slurm":
        return ["shardtune", "submit", setup.recipe, *as_flags(setup.slurm), *setup.flags()]
    return terminal_command(setup.recipe, setup.launcher.num_processes, setup.flags())


def terminal_command(script: str, ranks: int, flags: Sequence[str]) -> list[str]:
    launch = ["accelerate", "launch", "--config_file", _topology(), "--num_processes", str(ranks), "-m"]
    return [*launch * (ranks > 1), "shardtune", script, *flags]


def local_command(script: str, ranks: int, flags: Sequence[str]) -> list[str]:
    if ranks == 1:
        return [*_SHARDTUNE, script, *flags]
    with socket.create_server(("127.0.0.1", 0)) as probe:  # the usual port may be another user's
        port = probe.getsockname()[1]
    launch = ["--config_file", _topology(), "--num_processes", str(ranks), "--main_process_port", str(port)]
    return [sys.executable, "-m", "accelerate.commands.launch", *launch, "-m", "shardtune", script, *flags]


def submit_command(setup: Setup, flags: Sequence[str], log: Path) -> list[str]:
    output = shlex.quote(f"--output={str(log).replace('%', '%%')}")
    slurm = setup.slurm | {"sbatch_args": f"{setup.slurm.get('sbatch_args', '')} --parsable {output}"}
    return [*_SHARDTUNE, "submit", setup.recipe, *as_flags(slurm), *flags]


def recorded(events: Path, key: str, slurm_id: str | None = None) -> list[Any]:
    """The values of one kind of event, oldest first. `slurm_id` leaves out those of the command that submitted it."""
    with suppress(OSError):
        return [one[key] for one in read_json_lines(events) if key in one and slurm_id in (None, one["slurm_id"])]
    return []


def finish(
    words: Sequence[str], environment: Mapping[str, str], folder: str | None = None, events: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a command to its end. If it fails, raise the error that it recorded in `events`, or else all that it said."""
    done = subprocess.run(
        words,
        env={**environment, "PYTHONUTF8": "1", EVENTS_FILE: str(events or "")},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        errors = recorded(events, "error") if events else []
        raise UserError(errors[-1] if errors else done.stderr[-2000:] or f"{words[0]} exited with {done.returncode}.")
    return done


class Tools:
    """The data tools and the dry run. Options go in a private file, since other users can read command lines."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def _run(self, name: str, setup: Setup, *flags: str) -> tuple[str, list[str]]:
        """The command's output, and its warnings."""
        with tempfile.TemporaryDirectory() as folder:
            config, events = Path(folder, "run.yaml"), Path(folder, "events.jsonl")
            config.write_text(setup.yaml(), "utf-8")
            done = finish([*_SHARDTUNE, name, f"--config={config}", *flags], self._environment, events=events)
            return done.stdout, recorded(events, "warning")

    def preview(self, setup: Setup) -> tuple[str, dict[str, Any], list[str]]:
        """The output of check_data, the statistics of length_cdf, and as PNGs in base 64, any images and the plot."""
        replace(setup, options={"output_dir": "unused"} | setup.options).checked()
        with tempfile.TemporaryDirectory() as folder:
            images, plot, lengths = (Path(folder, name) for name in ("images.png", "lengths.png", "lengths.json"))
            samples, _ = self._run("check_data", setup, f"--save_images={images}")
            self._run("length_cdf", setup, f"--plot={plot}", f"--json={lengths}")
            pictures = [base64.b64encode(path.read_bytes()).decode() for path in (images, plot) if path.exists()]
            return samples, read_object(lengths), pictures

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
        out, warnings = self._run(setup.recipe, setup, "--dry_run=true", *as_flags(plan))
        return "".join(f"warning: {warning}\n" for warning in warnings) + out
