"""The token cache's folder, and `shardtune cache`, which lists and prunes it."""

import json
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from shardtune.console import say, table_console, warn
from shardtune.errors import UserError, counted
from shardtune.options.cache import CacheOptions
from shardtune.options.command_line import asked_for_help, parse_options
from shardtune.options.help_text import help_text
from shardtune.output.atomic import remove_abandoned

ABOUT = b"shardtune"  # in a file's schema: what it was made from
IMAGES = "images"  # the folder of those that were embedded in the data, or fetched
_FILE = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{16})?\.arrow")
_DAY = 24 * 3600


def cache_folder(chosen: str | None) -> Path:
    """By default beside the Hub's cache, which on a cluster is usually on a large shared disk already."""
    from huggingface_hub.constants import HF_HOME

    chosen = chosen or os.environ.get("SHARDTUNE_CACHE")
    usual = [Path(HF_HOME, "shardtune"), Path(tempfile.gettempdir(), f"shardtune-{os.getuid()}")]
    for folder in [Path(os.path.expanduser(chosen))] if chosen else usual:
        with suppress(OSError):
            folder.mkdir(0o700 if folder == usual[1] else 0o777, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK) and (folder != usual[1] or folder.stat().st_uid == os.getuid()):
                return folder
    raise UserError(f"The cache of tokens cannot be written in {folder}. Give another data_cache_dir.")


class _Entry(NamedTuple):
    idle_days: float  # since a run last began with it
    size: int
    path: Path

    def about(self) -> list[str]:
        """The source and the tokenizer."""
        import pyarrow as pa

        if self.path.name == IMAGES:
            return ["embedded and fetched images", ""]
        with suppress(OSError, pa.ArrowInvalid, KeyError, TypeError):
            return [*json.loads(pa.ipc.open_file(pa.memory_map(str(self.path))).schema.metadata[ABOUT])]
        return [f"{self.path.name[:8]} (damaged, or of an older release)", ""]


def _entries(folder: Path) -> list[_Entry]:
    """The most recently used first. Other files in the folder are not ours to list."""
    found = []
    for path in filter(lambda path: _FILE.fullmatch(path.name), folder.iterdir()):
        with suppress(FileNotFoundError):
            found.append(_Entry(max(0, time.time() - path.stat().st_mtime) / _DAY, path.stat().st_size, path))
    if files := _stored_images(folder / IMAGES):
        idle = max(0, time.time() - (folder / IMAGES).stat().st_mtime) / _DAY
        found.append(_Entry(idle, sum(path.stat().st_size for path in files), folder / IMAGES))
    return sorted(found)


def _stored_images(folder: Path) -> list[Path]:
    return [path for path in folder.glob("??/*") if re.fullmatch("[0-9a-f]{32}", path.name)]


def _size(entries: Sequence[_Entry]) -> str:
    return f"{counted(len(entries), 'file')}, {sum(entry.size for entry in entries) / 1e6:,.1f} MB"


def cache(arguments: Sequence[str]) -> None:
    """List the token cache, or with --prune, remove what has not been used for some time."""
    if arguments and (language := asked_for_help(arguments)):
        say(help_text(cache.__doc__ or "", CacheOptions, language))
        return
    options = parse_options(CacheOptions, arguments)
    if options.data_cache_dir and not os.path.isdir(options.data_cache_dir):
        raise UserError(f"--data_cache_dir: there is no folder {os.path.abspath(options.data_cache_dir)}.")
    entries = _entries(folder := cache_folder(options.data_cache_dir))
    old = [entry for entry in entries if entry.idle_days >= options.older_than_days]
    if options.prune:
        remove_abandoned(folder)
        removed = [entry for entry in old if _remove(entry)]
        say(f"Removed {_size(removed)}.")
        entries, old = [entry for entry in entries if entry not in removed], []
    table = Table("Data", "Tokenizer", "MB", "Last used", box=None)
    for entry in entries:
        used = f"{counted(int(entry.idle_days), 'day')} ago" if entry.idle_days >= 1 else "today"
        table.add_row(*(Text(text, overflow="fold") for text in entry.about()), f"{entry.size / 1e6:,.1f}", used)
    if entries:
        table_console().print(table)
    say(f"{folder} holds {_size(entries)}." + f" --prune would remove {_size(old)}." * bool(old))


def _remove(entry: _Entry) -> bool:
    try:
        for path in _stored_images(entry.path) if entry.path.name == IMAGES else [entry.path]:
            path.unlink(missing_ok=True)
        entry.path.with_name(f"{entry.path.name[:32]}.lock").unlink(missing_ok=True)
    except OSError as error:
        warn(f"Cannot remove {error.filename}: {error.strerror}.")
        return False
    return True
