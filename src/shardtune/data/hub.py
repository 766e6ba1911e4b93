"""The files of a data set on the Hugging Face Hub, or in a folder laid out like one.

`datasets` only says which files make up a subset's split. They are then read like any others, because its own readers
guess types (007 becomes 7) and give every row the keys of all.
"""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from shardtune.console import warn
from shardtune.data.files import DataFile
from shardtune.data.folders import choose_split
from shardtune.errors import UserError
from shardtune.options.datasets import Location


def repository_files(location: Location, for_evaluation: bool, cache: Path) -> list[DataFile]:
    """The Hub's answer is remembered, for nodes that cannot reach it but share the cache of tokens."""
    key = hashlib.sha256(repr((location, for_evaluation)).encode()).hexdigest()[:32]
    note = cache / f"hub-{key}.json"
    try:
        files = _ask(location, for_evaluation)
    except UserError:
        raise
    except Exception as error:  # `datasets` and its HTTP client have dozens of kinds, with no common base
        reason = " ".join(str(error).split())[:400]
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
        with suppress(OSError):
            aside = note.with_suffix(f".{os.urandom(4).hex()}")
            aside.write_text(json.dumps([asdict(file) for file in files]), "utf-8")
            aside.replace(note)
    return files


def _ask(location: Location, for_evaluation: bool) -> list[DataFile]:
    import datasets
    from huggingface_hub import HfFileSystem

    datasets.disable_progress_bars()
    builder = datasets.load_dataset_builder(
        location.path, location.subset, data_dir=location.folder, revision=location.revision
    )
    if not (splits := builder.config.data_files):
        raise ConnectionError("its list of files is not available")
    names = splits[choose_split(location, splits, for_evaluation)]
    if location.is_local:
        return [DataFile(name) for name in names]
    system = HfFileSystem()
    facts = [system.info(name) for name in names]
    return [DataFile(name, fact["blob_id"], fact["size"]) for name, fact in zip(names, facts, strict=True)]


def open_remote(address: str) -> IO[bytes]:
    """Reads by ranges, so nothing is stored."""
    from huggingface_hub import HfFileSystem

    file: Any = HfFileSystem().open(address, "rb")
    return file
