"""From a name in `dataset` to its files, and their records."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from shardtune.data.conversations import Layout
from shardtune.data.files import DataFile
from shardtune.data.hub import choose_split, repository_files
from shardtune.data.records import Place
from shardtune.errors import UserError
from shardtune.options.data import DataOptions
from shardtune.options.datasets import DATA_FILE, REGISTRY, Location, locate, matches

_NOT_DATA = (REGISTRY, "dataset_infos.json", "readme.txt", "license.txt")


@dataclass(frozen=True)
class Source:
    name: str
    files: list[DataFile]
    layout: Layout
    most: int | None  # records to read
    num_samples: int | None

    @cached_property
    def digests(self) -> list[str]:
        return [file.digest() + file.suffix for file in self.files]

    def records(self, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[tuple[Place, Any]]:
        def every() -> Iterator[tuple[Place, Any]]:
            done = 0
            for file in self.files:
                yield from file.records(self.layout.field_names, lambda read, done=done: on_bytes(done + read))  # type: ignore[misc]
                done += file.size

        return islice(every(), self.most)


def find_sources(options: DataOptions, cache: Path, for_evaluation: bool = False) -> list[Source]:
    sources = []
    for name in options.eval_dataset if for_evaluation else options.dataset:
        entry = locate(name, options.dataset_dir)
        layout = Layout({**entry.columns, **options.columns}, entry.tags, options.system)
        most = None if for_evaluation or entry.num_samples else options.max_samples
        sources.append(Source(name, _files(entry.location, for_evaluation, cache), layout, most, entry.num_samples))
    return sources


def _files(location: Location, for_evaluation: bool, cache: Path) -> list[DataFile]:
    folder = Path(location.path)
    if location.is_local and not location.subset and (folder / "dataset_dict.json").is_file():
        folder /= choose_split(location, _saved(folder / "dataset_dict.json", "splits"), for_evaluation)
        location = Location(str(folder))
    if not location.is_local or location != Location(location.path):
        if location.is_local and not folder.is_dir():
            raise UserError(f"{location.path} is no folder, so it has no subsets or splits.")
        return repository_files(location, for_evaluation, cache)
    paths = [path for match in matches(location.path) for path in _inside(Path(match))]
    if not paths:
        raise UserError(f"{location.path} holds no JSON, CSV, TSV, Parquet, Arrow or text file.")
    if folder.is_dir() and _mixes_splits(paths, folder):
        return repository_files(location, for_evaluation, cache)
    return [DataFile(str(path)) for path in paths]


def _saved(path: Path, key: str) -> Any:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not as `datasets` saves it.") from None


def _inside(path: Path) -> list[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is not a regular file, and data is read more than once. Save it first.")
        return [path]
    if (path / "state.json").is_file() and (path / REGISTRY).is_file():  # from `save_to_disk`
        return [path / file["filename"] for file in _saved(path / "state.json", "_data_files")]
    children = [path / name for name in sorted(os.listdir(path)) if not name.startswith((".", "__", "~$"))]
    wanted = [c for c in children if c.is_dir() or (DATA_FILE.search(c.name) and c.name.lower() not in _NOT_DATA)]
    return [file for child in wanted for file in _inside(child)]


def _mixes_splits(paths: list[Path], folder: Path) -> bool:
    """A folder with train.jsonl and test.jsonl must not be trained on as a whole."""
    names = ["".join(c if c.isalpha() else " " for c in str(path.relative_to(folder)).lower()) for path in paths]
    words = {word for name in names for word in name.split()}
    return bool(
        words & {"train", "training"} and words & {"test", "testing", "validation", "valid", "val", "dev", "eval"}
    )
