"""The files of a data set on the Hugging Face Hub, or in a folder laid out like one.

`datasets` only says which files make up a subset's split. They are then read like any others, because its own readers
guess types (007 becomes 7) and give every row the keys of all.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardtune.console import warn
from shardtune.data.sources.files import DataFile
from shardtune.data.sources.folders import choose_split
from shardtune.errors import UserError
from shardtune.job.once import once_a_folder, once_a_job
from shardtune.options.datasets import Location
from shardtune.output.atomic import write_atomically

Splits = dict[str, list[dict[str, Any]]]  # the fields of each `DataFile`


def repository_files(location: Location, for_evaluation: bool, cache: Path) -> list[DataFile]:
    """The file list is saved beside the token cache, for nodes that share the cache but cannot reach the Hub."""
    key = hashlib.sha256(repr((location, for_evaluation)).encode()).hexdigest()[:32]
    note = cache / f"hub-{key}.json"
    try:
        files = _ask(location, for_evaluation)
    except ConnectionError as reason:
        if location.is_local or not note.exists():
            what = (
                "Cannot read the data set in"
                if location.is_local
                else "There is no such file, and the Hub has not given"
            )
            raise UserError(f"{what} {location.path}: {reason}") from None
        warn(f"Using the files that {location.path} last had, since the Hub does not answer: {reason}")
        return [DataFile(**file) for file in json.loads(note.read_bytes())]
    if not location.is_local:
        listed = json.dumps([asdict(file) for file in files])
        once_a_folder(cache, [key, listed], lambda: _remember(note, listed))
    return files


def _remember(note: Path, listed: str) -> None:
    with suppress(OSError):
        if not note.exists() or note.read_bytes() != listed.encode():
            write_atomically(note, listed)


def _ask(location: Location, for_evaluation: bool) -> list[DataFile]:
    """Every rank chooses the split itself, so that a warning about the choice comes from rank 0, which prints it."""
    splits = _answer(location)
    return [DataFile(**file) for file in splits[choose_split(location, splits, for_evaluation)]]


def _answer(location: Location) -> Splits:
    """The Hub is asked once a job, also when it fails. Any failure is raised as a `ConnectionError`."""

    def attempt() -> Splits:
        try:  # on one rank, whose listing of the splits has cached what describes their files
            return {split: _describe(location, names) for split, names in _splits(location).items()}
        except Exception as error:  # `datasets` and its HTTP client have dozens of kinds, with no common base
            raise UserError(" ".join(str(error).split())[:400]) from None

    try:
        return attempt() if location.is_local else once_a_job(["data set", repr(location)], attempt)
    except UserError as error:
        raise ConnectionError(str(error)) from None


def _splits(location: Location) -> dict[str, list[str]]:
    import datasets

    datasets.disable_progress_bars()
    builder = datasets.load_dataset_builder(
        location.path, location.subset, data_dir=location.folder, revision=location.revision
    )
    if not (splits := builder.config.data_files):
        raise ConnectionError("its list of files is not available")
    return {str(split): list(names) for split, names in splits.items()}


def _describe(location: Location, names: list[str]) -> list[dict[str, Any]]:
    from huggingface_hub import HfFileSystem

    if location.is_local:
        return [asdict(DataFile(name)) for name in names]
    facts = zip(names, map(HfFileSystem().info, names), strict=True)
    return [asdict(DataFile(name, fact["blob_id"], fact["size"])) for name, fact in facts]
