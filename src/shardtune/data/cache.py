"""Each source's tokens, in an Arrow file that is written once and then mapped by every rank and tool."""

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from shardtune.console import warn
from shardtune.data.encoding import SCHEMA, Encoder, encode_in_parallel, in_batches
from shardtune.data.forms import Form
from shardtune.data.sources import Source
from shardtune.data.table import TokenTable
from shardtune.errors import UserError
from shardtune.options.data import DataOptions


def cache_folder(options: DataOptions) -> Path:
    """By default beside the Hub's cache, which on a cluster is usually on a large shared disk already."""
    from huggingface_hub.constants import HF_HOME

    chosen = options.data_cache_dir or os.environ.get("SHARDTUNE_CACHE")
    usual = [Path(HF_HOME, "shardtune"), Path(tempfile.gettempdir(), f"shardtune-{os.getuid()}")]
    for folder in [Path(os.path.expanduser(chosen))] if chosen else usual:
        with suppress(OSError):
            folder.mkdir(0o700 if folder == usual[1] else 0o777, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and (folder != usual[1] or folder.stat().st_uid == os.getuid()):
                return folder
    raise UserError(f"The cache of tokens cannot be written in {folder}. Give another data_cache_dir.")


@cache
def _code() -> str:
    """Tokens that other code has made are never taken for ours."""
    package = Path(__file__).parent
    digest = hashlib.sha256(" ".join(map(version, ("transformers", "tokenizers", "jinja2"))).encode())
    for path in (*sorted(package.glob("*.py")), package.parent / "text_files.py"):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached_tokens(source: Source, form: Form[Any], options: DataOptions, folder: Path, show: bool) -> TokenTable:
    """Needs no other rank. One process builds the file, and the others wait on a lock."""
    facts = [_code(), source.digests, asdict(source.layout), source.most, form.digest]
    key = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
    path = folder / f"{key}.arrow"
    if (batches := _mapped(path)) is None:
        try:
            with _locked(path.with_suffix(".lock")) as is_alone:
                if (batches := _mapped(path)) is None:
                    if path.exists():
                        warn(f"{path} is damaged, so it is made again.")
                    # Under a lock the name can be fixed, so that what a killed process left is written over.
                    aside = path.with_suffix(".partial" if is_alone else f".{os.urandom(4).hex()}")
                    try:
                        _build(aside, source, form, options, show)
                        aside.replace(path)
                    finally:
                        aside.unlink(missing_ok=True)
                    batches = _mapped(path)
        except OSError as error:
            raise UserError(f"Cannot write the tokens to {folder}: {error}. Give another data_cache_dir.") from None
    assert batches is not None
    return TokenTable(batches, source, key)


def _mapped(path: Path) -> list[pa.RecordBatch] | None:
    try:
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        return [reader.get_batch(index) for index in range(reader.num_record_batches)]
    except (OSError, pa.ArrowInvalid):
        return None


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """False where the file system has no locks. A POSIX lock ends with its process, and no forked worker has it."""
    with open(path, "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
            is_held = True
        except OSError:
            is_held = False
        yield is_held


def _build(path: Path, source: Source, form: Form[Any], options: DataOptions, show: bool) -> None:
    encoder = Encoder(source, form)
    with open(path, "wb") as file, _progress(source, show) as (on_bytes, on_rows):
        with pa.ipc.new_file(file, SCHEMA) as writer:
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
