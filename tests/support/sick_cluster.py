"""The doctor on two ranks, three times in one folder, each time with a fault put in. Run by test_doctor.py."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import libraries  # noqa: F401

from shardtune.distributed.backend import PlainBackend
from shardtune.distributed.zero.backend import ZeroBackend
from shardtune.doctor import bandwidth, examination, shared_folder
from shardtune.errors import TrainingError
from shardtune.options.doctor import DoctorOptions

HOME, RANK = Path(sys.argv[1]), os.environ["RANK"]


def examine(case):
    try:
        examination.examine(DoctorOptions(output_dir="out"))
        error = None
    except TrainingError as raised:
        error = str(raised)
    (HOME / f"{case}-{RANK}.error").write_text(json.dumps(error))
    if RANK == "0":
        shutil.copy("out/doctor.json", HOME / f"{case}.json")


def halved(backend):
    """As if the ranks' losses were averaged once too often."""
    accumulate = backend.accumulate
    return patch.object(
        backend, "accumulate", lambda self, rows, weight, *a, **k: accumulate(self, rows, weight / 2, *a, **k)
    )


os.chdir(HOME / ("shared" if RANK == "0" else "local"))
with patch.object(shared_folder, "PATIENCE", 0):
    examine("folder")

os.chdir(HOME / "shared")
one_of_each_backend = [check for check in examination.CHECKS if check.name not in ("ZeRO stage 1", "ZeRO stage 3")]
with patch.object(examination, "CHECKS", one_of_each_backend), halved(PlainBackend), halved(ZeroBackend):
    examine("scale")

with patch.object(bandwidth, "in_rounds", side_effect=RuntimeError("NCCL error: unhandled system error")):
    examine("raises")
