"""What a run's folder tells of it, whether it is running, stopped or finished."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from shardtune.errors import UserError

STATUS = "status.json"
LAUNCH_MARK = "SHARDTUNE_LAUNCH"  # a variable whose value a run repeats there, so that the web form knows its own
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
            texts = (folder / "metrics.jsonl").read_bytes().splitlines()
            options = yaml.safe_load((folder / "run.yaml").read_bytes())
        except OSError as error:
            raise UserError(f"{folder} is not a run's output_dir: {error.strerror} ({error.filename}).") from None
        except yaml.YAMLError:
            options = None
        # The last line may be half written.
        lines = [line for line in map(_object, texts) if isinstance(line.get("step"), int)]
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
        """The first step of that phase."""
        seen = (line["step"] for line in self.lines if line.get("swa_snapshots"))
        return self.status.get("averaging_from") or next(seen, None)


def _object(text: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def read_object(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds something else."""
    with suppress(OSError):
        return _object(path.read_bytes())
    return {}
