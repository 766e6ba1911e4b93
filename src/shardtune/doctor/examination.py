"""Running the checks in turn on every rank."""

import os
import shutil
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from shardtune.console import launcher_rank, say
from shardtune.distributed.cluster import join_cluster
from shardtune.doctor.bandwidth import Bandwidth
from shardtune.doctor.check import Check, Result, Target
from shardtune.doctor.devices import Devices
from shardtune.doctor.locks import Locks
from shardtune.doctor.report import Report
from shardtune.doctor.shared_folder import SharedFolder
from shardtune.doctor.training import Training
from shardtune.doctor.versions import Versions, installed
from shardtune.errors import Stopped, TrainingError, UserError, counted
from shardtune.job.ending import ON_A_STALL
from shardtune.options.doctor import DoctorOptions
from shardtune.options.output import RESUME_BY_DEFAULT
from shardtune.options.sharding import LAUNCHER_VARIABLES, resolve_sharding
from shardtune.options.training import TrainOptions
from shardtune.output.atomic import SCRATCH, writing

CHECKS: tuple[Check, ...] = (Versions(), Devices(), Bandwidth(), SharedFolder(), Locks(), *map(Training, range(4)))
_LAUNCH = "launch"
# The doctor's runs choose their own stage and precision. They are not the job's run, and must not requeue it.
_SET_ASIDE = (*LAUNCHER_VARIABLES, RESUME_BY_DEFAULT, "SHARDTUNE_JOB_DIR", ON_A_STALL)


def examine(options: DoctorOptions) -> None:
    """Every rank must call this. Raises on all unless everything holds."""
    folder = Path(options.output_dir).absolute()
    report = Report(folder, [_LAUNCH, *(check.name for check in CHECKS)], installed())
    if launcher_rank() == 0:
        report.remove_earlier()
    _save(report)  # here and after each check, so that a job that hangs or is killed leaves what it had found
    with _own_settings():
        with _recording_an_error(report, _LAUNCH):
            target = _join(folder)
        report.add(_LAUNCH, Result("ok", f"{counted(target.cluster.world_size, 'rank')} joined."))
        for check in CHECKS:
            _save(report)
            if unmet := [name for name in check.needs if report.results[name].status == "failed"]:
                report.add(check.name, Result("not run", f"It needs the check of the {unmet[0]} to hold."))
                continue
            say(f"Checking: {check.name}")
            with _recording_an_error(report, check.name):
                report.add(check.name, check.run(target))
    _save(report)
    report.print()
    if target.cluster.is_first:
        shutil.rmtree(target.scratch, ignore_errors=True)
    target.cluster.gather(None)  # a launcher ends all ranks when one fails, and the first must have finished by then
    if not report.holds:
        raise TrainingError("\n".join([*report.failures, f"For a bug report, attach {folder / 'doctor.json'}."]))
    say(f"All checks hold. The report is in {report.path}.")


def _join(folder: Path) -> Target:
    cluster = join_cluster(*resolve_sharding(TrainOptions(zero_stage=0)))[1]
    name = cluster.broadcast(f"{SCRATCH}doctor-{os.urandom(4).hex()}", 0)
    return Target(cluster, cluster.gather(socket.gethostname()), folder / name)


def _save(report: Report) -> None:
    if launcher_rank() == 0:
        with writing(report.path.parent):
            report.save()


@contextmanager
def _own_settings() -> Iterator[None]:
    kept = {name: os.environ.pop(name) for name in _SET_ASIDE if name in os.environ}
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # TF32 would round away the agreement with the plain loop
    try:
        yield
    finally:
        os.environ.update(kept)
        torch.set_float32_matmul_precision(precision)


@contextmanager
def _recording_an_error(report: Report, name: str) -> Iterator[None]:
    """An error ends the examination, with no further collective: the other ranks may be waiting in one."""
    try:
        yield
    except Stopped as stop:  # by a signal, during one of the doctor's runs
        raise Stopped(f"Stopped in the check of {name}, so not all was checked.", stop.status or 1) from None
    except Exception as error:
        cause = str(error) if isinstance(error, UserError | TrainingError) else f"{type(error).__name__}: {error}"
        report.add(name, Result("failed", cause, {"traceback": traceback.format_exc()}))
        where = ""
        with suppress(OSError):
            report.save()
            where = f"\nFor a bug report, attach the files doctor*.json in {report.path.parent}."
        report.print()
        raise TrainingError("\n".join(report.failures) + where) from None
