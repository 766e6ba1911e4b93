"""Ending a rank from outside its main thread, which may be in a collective that will never return."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from shardtune.console import record_event
from shardtune.job.monitor import Fault

ON_A_STALL = "SHARDTUNE_STALL_SIGNAL"  # slurm/train.sbatch names the signal on which it requeues the job
_FOR_LAST_WORDS = 8  # seconds to record the cause, since the file system may be what hangs
_FOR_SLURM = 20


def end_process(fault: Fault, rank: int, last_words: Callable[[str], str]) -> NoReturn:
    """`last_words` records the cause, and returns it with advice. Each machine's log gets it once."""
    speaks = os.environ.get("LOCAL_RANK", "0") == "0" or (rank == 1 and 0 in fault.ranks)
    requeues = fault.is_stall and ON_A_STALL in os.environ
    if speaks:
        texts = [fault.text]

        def record() -> None:
            texts.append(last_words(fault.text))
            record_event(error=texts[-1])

        writer = threading.Thread(target=record, daemon=True)
        writer.start()
        writer.join(_FOR_LAST_WORDS)
        with suppress(OSError):  # not `print`, whose lock the main thread may hold
            os.write(2, f"error: {texts[-1]}\n".encode(errors="replace"))
        if requeues:
            command = ["scancel", "--batch", f"--signal={os.environ[ON_A_STALL]}", os.environ["SLURM_JOB_ID"]]
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run(command, timeout=_FOR_SLURM, check=False)
    # A launcher ends its other ranks as soon as one exits, and srun those of the other machines.
    time.sleep(1 if speaks else _FOR_LAST_WORDS + _FOR_SLURM if requeues else 2)
    _kill_stopped_siblings()
    os._exit(fault.status)


def _kill_stopped_siblings() -> None:
    """A stopped rank does not act on its launcher's SIGTERM, and would keep its GPU until the launcher gives up."""
    with suppress(psutil.Error):
        own = psutil.Process()
        for other in psutil.Process(own.ppid()).children() if "TORCHELASTIC_RUN_ID" in os.environ else ():
            if other.status() == psutil.STATUS_STOPPED and other.cmdline() == own.cmdline():
                other.kill()
