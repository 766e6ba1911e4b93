"""Reading a run's metrics, options and status from its folder, whether it is running, stopped or finished."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from shardtune.errors import UserError

STATUS = "status.json"
REPORT = "report.html"
REPORT_START = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="shardtune">\n'
)
LAUNCH_MARK = "SHARDTUNE_LAUNCH"  # a run copies this variable to status.json, so the web form can recognise it
State = Literal["running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class History:
    folder: Path
    lines: list[dict[str, Any]]
    options: dict[str, Any]
    status: dict[str, Any]
    summary: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            records = read_json_lines(folder / "metrics.jsonl")
            options = yaml.safe_load((folder / "run.yaml").read_bytes())
        except OSError as error:
            raise UserError(f"{folder} is not a run's output_dir: {error.strerror} ({error.filename}).") from None
        except yaml.YAMLError:
            options = None
        lines = [line for line in records if isinstance(line.get("step"), int)]
        status, summary = read_object(folder / STATUS), read_object(folder / "summary.json")
        earlier = {"steps": read_object(folder / "identity.json").get("steps"), "resumed_at": summary.get("resumed_at")}
        return cls(folder, lines, options if isinstance(options, dict) else {}, earlier | status, summary)

    @property
    def state(self) -> State:
        """A run that was killed outright still counts as running."""
        return "finished" if self.summary else self.status.get("state", "stopped")

    @property
    def step(self) -> int:
        return max([self.status.get("step", 0), *(line["step"] for line in self.lines)])

    @property
    def total_steps(self) -> int:
        return self.status["steps"] or self.step

    @property
    def restarts(self) -> list[int]:
        return self.status["resumed_at"] or []

    @property
    def averaging_from(self) -> int | None:
        """The first step of the SWA phase."""
        seen = (line["step"] for line in self.lines if line.get("swa_snapshots"))
        return self.status.get("averaging_from") or next(seen, None)


def _object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    """A damaged line, such as a last one that is half written, gives an empty record."""
    return [*map(_object, path.read_bytes().splitlines())]


def is_report(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(REPORT_START)) == REPORT_START.encode()
    return False


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds something else."""
    with suppress(OSError):
        return _object(path.read_bytes())
    return {}
