"""Checking that the launch gave what it was asked for. Launchers fall back to fewer ranks without a word."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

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


def launcher_pid() -> int | None:
    """The parent process, if that is a launcher."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or _launch_arguments(parent_command()) is not None
    return os.getppid() if is_launched else None


def ranks_asked(command: Sequence[str]) -> int | None:
    """The number of processes that an `accelerate launch` command asks for. None for any other command."""
    arguments = _launch_arguments(command)
    return None if arguments is None else _num_processes(arguments)


def _launch_arguments(command: Sequence[str]) -> Sequence[str] | None:
    for index, word in enumerate(command[:4]):
        name = Path(word).name
        if name in ("accelerate", "accelerate.commands.accelerate_cli") and "launch" in command[index + 1 : index + 2]:
            return command[index + 2 :]
        if name in ("accelerate-launch", "accelerate.commands.launch"):
            return command[index + 1 :]
    return None


def _num_processes(arguments: Sequence[str]) -> int | None:
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    launch = launch_command_parser().parse_known_args(arguments)[0]
    config_file = launch.config_file or (None if launch.cpu else default_config_file)
    if launch.num_processes is None and config_file and os.path.isfile(config_file):
        return int(load_config_from_file(config_file).num_processes)
    return None if launch.num_processes is None else int(launch.num_processes)
