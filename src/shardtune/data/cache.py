"""Each source's tokens, in an Arrow file that is written once and then mapped by every rank and tool."""

import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from shardtune.console import warn
from shardtune.data.cache_folder import ABOUT, IMAGES
from shardtune.data.encoding import SCHEMA, Encoder, encode_in_parallel, in_batches
from shardtune.data.row_format import RowFormat
from shardtune.data.sources.source import Source
from shardtune.data.table import TokenTable
from shardtune.errors import UserError
from shardtune.job.once import once_a_folder, once_a_job
from shardtune.options.data import DataOptions
from shardtune.output.atomic import remove_abandoned, written_aside
from shardtune.output.lock import file_lock


@cache
def _code() -> str:
    """Tokens that other code has made are never taken for ours."""
    package = Path(__file__).parent
    digest = hashlib.sha256(" ".join(map(version, ("transformers", "tokenizers", "jinja2"))).encode())
    for path in (
        *sorted(package.rglob("*.py")),
        package.parent / "text_files.py",
        package.parent / "packing/images.py",
    ):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_tokens(
    source: Source, row_format: RowFormat[Any], options: DataOptions, folder: Path, show: bool
) -> TokenTable:
    """Needs no other rank. Of those that come, one for each cache builds the file, and the others wait."""
    facts = [_code(), source.digests, asdict(source.layout), source.most, row_format.digest, row_format.custom_digest]
    key, built = _key(facts), set[str]()

    def build(key: str, path: Path) -> None:
        built.add(key)
        _build(path, source, row_format, options, show)

    @cache
    def find_or_build(key: str) -> list[pa.RecordBatch]:
        try:
            if (batches := _find(folder, key)) is not None:
                return batches
            with ExitStack() as stack:
                with suppress(OSError):  # the lock only saves work, and its file may be another user's
                    stack.enter_context(file_lock(folder / f"{key}.lock"))
                if (batches := _find(folder, key)) is not None:
                    return batches
                return _add(folder, key, partial(build, key))
        except OSError as error:
            raise UserError(f"Cannot write the tokens to {folder}: {error}. Give another data_cache_dir.") from None

    def fill() -> None:
        remove_abandoned(folder)
        find_or_build(key)

    def up_to_date() -> str:
        """The key of a table whose images are as they were. Each that is not leads to the key of its successor."""
        own = key
        while (changed := TokenTable(find_or_build(own), source).changed_images()) and own not in built:
            own = _key([own, changed])
        return own

    # A refusal is shared too. It names the file, and depends on skip_bad_rows.
    once_a_folder(folder, [key, source.name, options.skip_bad_rows], fill)
    if not len((table := TokenTable(find_or_build(key), source, key)).with_text("image_files")):
        return table
    with suppress(OSError):
        os.utime(folder / IMAGES)  # so that pruning spares it
    places = [layout.image_folders for layout in source.layouts.values()]
    return TokenTable(
        find_or_build(once_a_job([key, str(folder), places, socket.gethostname()], up_to_date)), source, key
    )


def _key(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _add(folder: Path, key: str, build: Callable[[Path], None]) -> list[pa.RecordBatch]:
    """Each writer has a name of its own. Replacing a file would, on NFS, crash the nodes that have it mapped."""
    path = folder / f"{key}.{os.urandom(8).hex()}.arrow"
    with written_aside(path) as aside:
        build(aside)
        if (batches := _find(folder, key)) is not None:  # another writer was faster
            return batches
        aside.rename(path)
    return _batches(pa.memory_map(str(path)))


def _find(folder: Path, key: str) -> list[pa.RecordBatch] | None:
    """Writers that end at the same moment leave several files, all alike."""
    for path in sorted(folder.glob(f"{key}.*.arrow")):
        with suppress(OSError):  # a file that we cannot open may be whole, and in use
            mapped = pa.memory_map(str(path))
            try:
                batches = _batches(mapped)
            except (OSError, pa.ArrowInvalid):
                warn(f"{path} is damaged, so it is made again.")
                path.unlink()
                continue
            with suppress(OSError):
                path.touch()  # so that pruning spares it
            return batches
    return None


def _batches(mapped: pa.MemoryMappedFile) -> list[pa.RecordBatch]:
    reader = pa.ipc.open_file(mapped)
    return [reader.get_batch(index) for index in range(reader.num_record_batches)]


def _build(path: Path, source: Source, row_format: RowFormat[Any], options: DataOptions, show: bool) -> None:
    encoder, about = Encoder(source, row_format), json.dumps([source.name, str(row_format.tokenizer.name_or_path)])
    with open(path, "wb") as file, _progress(source, show) as (on_bytes, on_rows):
        with pa.ipc.new_file(file, SCHEMA.with_metadata({ABOUT: about})) as writer:
            for batch in encode_in_parallel(
                encoder, in_batches(source.records(on_bytes)), options.preprocessing_num_workers
            ):
                if not options.skip_bad_rows and batch["bad"].null_count < len(batch):
                    TokenTable([batch], source).refuse_bad_rows()
                writer.write_batch(batch)
                on_rows(len(batch))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _progress(source: Source, show: bool) -> Iterator[tuple[Callable[[int], None], Callable[[int], None]]]:
    """On standard error: always with `show`, and otherwise on a terminal."""
    console, size, rows = Console(stderr=True), sum(file.size for file in source.files) or 1, 0
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[rows]:,} rows"), TimeRemainingColumn()
    hidden = not (show or console.is_terminal)
    with Progress("Tokenising", *columns, console=console, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task("", total=size, rows=0)

        def on_rows(count: int) -> None:
            nonlocal rows
            rows += count
            bar.update(task, rows=rows, refresh=True)

        yield lambda done: bar.update(task, completed=done), on_rows
        bar.update(task, completed=size)
