"""Finding the checkpoint that a run resumes from. For the first rank; nothing here writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardtune.console import say, warn
from shardtune.errors import UserError
from shardtune.output.checkpoint_directory import SET_ASIDE, STATE, Damaged, verify
from shardtune.output.folder import RunFolder


@dataclass(frozen=True)
class Checkpoint:
    """A folder that has been verified."""

    path: Path
    files: list[str]
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["position"]["steps"])

    def describe(self) -> str:
        return f"Resuming from {self.path}, after step {self.step}."


def find_checkpoint(folder: RunFolder) -> Checkpoint | None:
    if step := folder.abandoned_step:
        warn(
            f"overwrite_output_dir starts anew, although the run in {folder.path} is unfinished. Its checkpoint of "
            f"step {step} goes to {SET_ASIDE}/. To go on with that run instead, give --resume_from_checkpoint auto."
        )
    if folder.continues and (newest := _newest_sound(folder)):
        return newest
    if folder.given_checkpoint:
        try:
            return _open(folder.given_checkpoint, folder)
        except Damaged as damage:
            raise UserError(f"{folder.given_checkpoint} is damaged, or no checkpoint of shardtune: {damage}.") from None
    if folder.continues and not folder.is_finished:
        say(f"There is no checkpoint to resume in {folder.path}, so the run starts from the beginning.")
    return None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from None


def _open(path: Path, folder: RunFolder) -> Checkpoint:
    return Checkpoint(path, verify(path, folder.checkpoints.known), read_json(path / STATE))


def _newest_sound(folder: RunFolder) -> Checkpoint | None:
    for step in reversed(folder.checkpoints.steps()):
        try:
            return _open(folder.checkpoints.path(step), folder)
        except Damaged as damage:
            warn(f"Passing over {folder.checkpoints.path(step)}, which is damaged: {damage}.")
    return None
