"""From a name in `dataset` to its files, and their records."""

import codecs
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from shardtune.data.layouts.layout import Layout
from shardtune.data.records import Place
from shardtune.data.row_format import RowFormat
from shardtune.data.sources.files import DataFile
from shardtune.data.sources.folders import folder_files, has_subsets
from shardtune.data.sources.hub import repository_files
from shardtune.errors import UserError, some_of
from shardtune.job.once import once_for_files
from shardtune.options.data import DataOptions
from shardtune.options.datasets import Location, locate, matches


@dataclass(frozen=True)
class Source:
    name: str
    files: list[DataFile]
    layout: Layout
    most: int | None  # how many records to read; None for all
    num_samples: int | None
    left_out: list[Path]  # the files of its folder that are not read
    encoding: str | None = None  # of its text files; None to detect it
    media_dir: str | None = None
    dataset_dir: str | None = None

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """By each file's name. An image's path starts at `media_dir`, or else beside the file or at `dataset_dir`."""

        def folders(file: DataFile) -> tuple[str, ...]:
            usual = os.path.dirname(file.name) or ".", self.dataset_dir
            return (self.media_dir,) if self.media_dir else (*dict.fromkeys(filter(None, usual)),)

        return {file.name: replace(self.layout, image_folders=folders(file)) for file in self.files}

    def describe(self) -> list[str]:
        """Which files were chosen, where there was a choice."""
        read = f"  {self.name} is {some_of(os.path.basename(file.name) for file in self.files)}."
        unread = f" Left out: {some_of(path.name for path in self.left_out)}." if self.left_out else ""
        return [read + unread] if unread or len(self.files) > 1 else []

    @cached_property
    def digests(self) -> list[str]:
        """Of each file's content and how it is decoded. The token cache and the resume check compare them."""
        key = ["digests", [(file.name, file.remote_digest) for file in self.files]]
        paths = [file.name for file in self.files if not file.remote_digest]
        digests = once_for_files(key, paths, lambda: [file.digest() + file.suffix for file in self.files])
        return [f"{digest} {codecs.lookup(self.encoding).name}" for digest in digests] if self.encoding else digests

    def records(self, on_bytes: Callable[[int], None] = lambda _: None) -> Iterator[tuple[Place, Any]]:
        def every() -> Iterator[tuple[Place, Any]]:
            done, fields = 0, self.layout.field_names
            for file in self.files:
                yield from file.records(fields, lambda read, done=done: on_bytes(done + read), self.encoding)  # type: ignore[misc]
                done += file.size

        return islice(every(), self.most)


def find_sources(
    options: DataOptions, row_format: RowFormat[Any], cache: Path, for_evaluation: bool = False
) -> list[Source]:
    sources = []
    for name in options.eval_dataset if for_evaluation else options.dataset:
        entry = locate(name, options.dataset_dir)
        layout = Layout({**entry.columns, **options.columns}, entry.tags, options.system, row_format.candidates)
        most = None if for_evaluation or entry.num_samples else options.max_samples
        files, left_out = _files(entry.location, for_evaluation, cache)
        folders = options.media_dir, options.dataset_dir
        sources.append(Source(name, files, layout, most, entry.num_samples, left_out, options.encoding, *folders))
    return sources


def _files(location: Location, for_evaluation: bool, cache: Path) -> tuple[list[DataFile], list[Path]]:
    """Also gives the files of a folder that are left out."""
    is_folder = location.is_local and os.path.isdir(location.path)
    if location.is_local and not is_folder and location != Location(location.path):
        raise UserError(f"{location.path} is not a folder, so it has no subsets or splits.")
    if not location.is_local or location.subset or location.folder or (is_folder and has_subsets(Path(location.path))):
        return repository_files(location, for_evaluation, cache), []
    files, left_out = list[Path](), list[Path]()
    for match in matches(location.path):
        if os.path.isdir(match):
            read, unread = folder_files(replace(location, path=match), for_evaluation)
            files, left_out = files + read, left_out + unread
        elif os.path.isfile(match):
            files.append(Path(match))
        else:
            raise UserError(f"{match} is not a regular file, and data is read more than once. Save it first.")
    return [DataFile(str(path)) for path in files], left_out
