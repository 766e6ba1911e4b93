"""Checking that the launch gave what it was asked for. Launchers fall back to fewer ranks, and torch to the CPU."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardtune.distributed.devices import LaunchDevices, check_gpus
from shardtune.errors import UserError
from shardtune.options.command_line import parent_command

_TASK_COUNTS = {"SLURM_STEP_NUM_TASKS": "srun", "OMPI_COMM_WORLD_SIZE": "mpirun", "PMI_SIZE": "mpirun"}


def check_launch(environ: Mapping[str, str] = os.environ) -> None:
    world_size = int(environ.get("WORLD_SIZE", 1))
    # With one launcher in each task, it is the launchers that must know of each other.
    joined = int(environ.get("GROUP_WORLD_SIZE", world_size))
    for variable, starter in _TASK_COUNTS.items():
        # Under `srun --pty` only the first task has the terminal, and so only it runs what is typed.
        if int(environ.get(variable, 1)) > joined and "SLURM_PTY_PORT" not in environ:
            raise UserError(
                f"{starter} started {environ[variable]} copies that are not joined, so each would train alone. Start "
                "one `accelerate launch` per machine, with --num_machines and --machine_rank. If they are meant to be "
                f"separate runs, unset {variable}."
            )
    if int(environ.get("RANK", 0)) >= world_size:
        raise UserError(
            f"RANK is {environ['RANK']} and WORLD_SIZE is {world_size}, so this copy is joined to no other."
        )

    asked = ranks_asked(parent_command())
    if asked is not None and asked > world_size:
        raise UserError(
            f"`accelerate launch` was asked for {asked} processes and started {world_size}. It starts only one with "
            "--cpu or distributed_type NO, and the same number on each machine. For ranks on the CPU use "
            "--config_file launch/cpu.yaml, and on GPUs launch/multi_gpu.yaml."
        )
    check_gpus(environ, devices_asked(parent_command()))


def launcher_pid() -> int | None:
    """The parent process, if that is a launcher."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or _launch_arguments(parent_command()) is not None
    return os.getppid() if is_launched else None


def ranks_asked(command: Sequence[str]) -> int | None:
    """The number of processes that an `accelerate launch` command asks for. None for any other command."""
    for settings in _settings(command):
        if settings.num_processes is not None:
            return int(settings.num_processes)
    return None


def devices_asked(command: Sequence[str]) -> LaunchDevices:
    """Read from the command, since Accelerate passes gpu_ids on to its ranks only if torch is a GPU build."""
    found = _settings(command)
    gpu_ids = next((str(settings.gpu_ids) for settings in found if settings.gpu_ids is not None), None)
    kinds = [getattr(settings, "distributed_type", None) for settings in found]
    return LaunchDevices(gpu_ids, bool(found) and (found[0].multi_gpu or "MULTI_GPU" in kinds))


def _launch_arguments(command: Sequence[str]) -> Sequence[str] | None:
    for index, word in enumerate(command[:4]):
        name = Path(word).name
        if name in ("accelerate", "accelerate.commands.accelerate_cli") and "launch" in command[index + 1 : index + 2]:
            return command[index + 2 :]
        if name in ("accelerate-launch", "accelerate.commands.launch"):
            return command[index + 1 :]
    return None


def _settings(command: Sequence[str]) -> list[Any]:
    """The flags of an `accelerate launch` command, and then its file if it has one. Empty for any other command."""
    if (arguments := _launch_arguments(command)) is None:
        return []
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = launch_command_parser().parse_known_args(arguments)[0]
    file = flags.config_file or (None if flags.cpu else default_config_file)
    return [flags, load_config_from_file(file)] if file and os.path.isfile(file) else [flags]
