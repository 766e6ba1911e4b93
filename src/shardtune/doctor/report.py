"""The results so far, as a table and as a JSON file for a bug report."""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.table import Table

from shardtune.console import launcher_rank, table_console
from shardtune.doctor.check import Result
from shardtune.output.atomic import write_json

FORMAT_VERSION = 1
# Named one by one, since the file is meant to be passed on, and other variables may hold secrets.
_SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "ACCELERATE_USE_CPU",
    "OMP_NUM_THREADS",
    "GLOO_SOCKET_IFNAME",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_JOB_ID",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_PARTITION",
    "SLURM_GPUS_ON_NODE",
)


class Report:
    """Every rank keeps one. The first rank's is doctor.json, and another saves its own only if a check raises there."""

    def __init__(self, folder: Path, names: list[str], versions: dict[str, str | None]) -> None:
        self.path = folder / (f"doctor-rank-{rank}.json" if (rank := launcher_rank()) else "doctor.json")
        self.results = dict.fromkeys(names, Result("not run", "The doctor did not get this far."))
        self._seconds: dict[str, float] = {}
        self._last = time.monotonic()
        self._about = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "rank": rank,
            "host": socket.gethostname(),
            "versions": versions,
            "environment": {
                name: value
                for name, value in sorted(os.environ.items())
                if name in _SETTINGS or name.startswith(("NCCL_", "TORCH_NCCL_"))
            },
        }

    def add(self, name: str, result: Result) -> None:
        now = time.monotonic()
        self.results[name], self._seconds[name], self._last = result, round(now - self._last, 2), now

    @property
    def holds(self) -> bool:
        return all(result.status in ("ok", "warning") for result in self.results.values())

    @property
    def failures(self) -> list[str]:
        return [f"{name}: {result.text}" for name, result in self.results.items() if result.status == "failed"]

    def save(self) -> None:
        checks = [{"name": name, "seconds": self._seconds.get(name), **asdict(r)} for name, r in self.results.items()]
        content = {"format_version": FORMAT_VERSION, "holds": self.holds, **self._about, "checks": checks}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_json(self.path, json.loads(json.dumps(content), parse_constant=str))  # JSON has no NaN or infinity

    def remove_earlier(self) -> None:
        """The files that other ranks left in an earlier examination."""
        for path in self.path.parent.glob("doctor-rank-*.json"):
            with suppress(OSError):
                path.unlink()

    def print(self) -> None:
        table = Table("Check", "Status", box=box.SIMPLE_HEAD, show_edge=False)
        table.add_column("Found", overflow="fold")
        for name, result in self.results.items():
            table.add_row(name, "FAILED" if result.status == "failed" else result.status, result.text)
        table_console().print(table)
