"""The folder of an export. Its files appear only once they have been verified. Imports no torch."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardtune.engine.durable import SCRATCH, empty_staging, files_in, flush, remove_files, writing
from shardtune.engine.folder import FORMAT_VERSION
from shardtune.engine.lock import locked
from shardtune.errors import UserError, some_of
from shardtune.options.export import ExportOptions

RECORD = "export.json"


class Destination:
    def __init__(self, options: ExportOptions) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("export is one process on a CPU. Run it without a launcher.")
        self.path, self._overwrites = Path(os.path.expanduser(options.output_dir)), options.overwrite_output_dir
        self.facts: dict[str, Any] = {}
        for source in (options.adapter_name_or_path, *options.checkpoints):
            self.refuse_input(source)
        self._earlier()

    def refuse_input(self, source: str | None) -> None:
        if source and Path(source).resolve() == self.path.resolve():
            raise UserError(f"output_dir is also the input {source}. Choose another folder.")

    def _earlier(self) -> list[str]:
        """The files of an export that this one replaces."""
        with writing(self.path):
            present = (
                [name for name in os.listdir(self.path) if not name.startswith(SCRATCH)] if self.path.exists() else []
            )
        if not present:
            return []
        try:
            listed = {RECORD, *json.loads((self.path / RECORD).read_bytes())["files"]}
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(
                f"output_dir {self.path} holds {some_of(sorted(present), 3)}, and no export. Choose another."
            ) from None
        if not self._overwrites:
            raise UserError(
                f"output_dir {self.path} holds an export. Choose another, or give --overwrite_output_dir true."
            )
        return [name for name in files_in(self.path) if name in listed]

    @contextmanager
    def staging(self) -> Iterator[tuple[Path, Path]]:
        """A folder for the result, and one for scratch files."""
        is_new = not self.path.exists()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                with locked(self.path):
                    aside = empty_staging(self.path)
                    try:
                        (aside / "result").mkdir()
                        yield aside / "result", aside / "scratch"
                        self._publish(aside / "result")
                    finally:
                        shutil.rmtree(aside, ignore_errors=True)
            finally:
                if is_new and not os.listdir(self.path):
                    self.path.rmdir()

    def _publish(self, result: Path) -> None:
        earlier, names = self._earlier(), files_in(result)
        if foreign := [name for name in names if name not in earlier and os.path.lexists(self.path / name)]:
            raise UserError(f"{self.path} holds {some_of(foreign)}, which no export wrote, and which stay.")
        record = {"format_version": FORMAT_VERSION, "written_by": "shardtune", **self.facts, "files": names}
        (result / RECORD).write_text(json.dumps(record, indent=2) + "\n", "utf-8")
        for name in (RECORD, *names):
            flush(result / name)
        # No loader finds a mixture of two exports: the configuration goes first, and comes last.
        remove_files(self.path, sorted({*earlier} - {RECORD}, key=lambda name: not name.endswith("config.json")))
        for name in (RECORD, *sorted(names, key=lambda name: name in ("config.json", "adapter_config.json"))):
            (self.path / name).parent.mkdir(exist_ok=True)
            (result / name).replace(self.path / name)
        flush(self.path)
