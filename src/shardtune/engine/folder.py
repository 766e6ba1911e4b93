"""The output folder, and the list of the files in it that shardtune wrote. Imports no torch, to refuse at once."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from shardtune.errors import UserError, some_of
from shardtune.options.config_file import INPUT_PATHS
from shardtune.options.output import OutputOptions

MANIFEST = "files.json"
LAST = "last"  # the final iterate, when the result is an average
FORMAT_VERSION = 1
_STAGING = ".shardtune-partial"
# A stranger's file of such a name would be replaced by ours, or be loaded in place of it.
_RESERVED = (
    MANIFEST,
    "run.yaml",
    "metrics.jsonl",
    "summary.json",
    "held_out.jsonl",
    LAST,
    "adapter_config.json",
    "adapter_model.*",
    "quantization_config.json",
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates",
)


class RunFolder:
    """Checks the folder when it is made, and writes nothing before `start`. Only the first rank writes."""

    def __init__(self, options: OutputOptions) -> None:
        self.path = Path(options.output_dir).expanduser()
        self._overwrite = options.overwrite_output_dir
        self._files: set[str] = set()
        for name in ("model_name_or_path", "adapter_name_or_path"):
            if (source := getattr(options, name, None)) and Path(source).resolve() == self.path.resolve():
                raise UserError(f"output_dir is also {name}, which the run would destroy. Choose another folder.")
        doomed = [(self.path / name).resolve() for name in self._check()]
        for name in INPUT_PATHS:
            value = getattr(options, name, None) or ()
            for source in [value] if isinstance(value, str) else value:
                if any(Path(source).resolve() in (path, path.parent) for path in doomed):
                    raise UserError(f"{name} is {source}, which overwriting would remove. Copy it elsewhere first.")

    def _check(self) -> set[str]:
        """Refuse a folder that cannot be used. Returns the files of an earlier run in it."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
            raise UserError(f"output_dir {self.path} cannot be written: {nearest} is not a writable folder.")
        present = sorted(os.listdir(self.path)) if self.path.exists() else []
        if present and not self._overwrite:
            raise UserError(
                f"output_dir {self.path} is not empty. Choose another, or give --overwrite_output_dir true."
            )
        ours = self._listed()
        tops = {Path(name).parts[0] for name in ours}
        if foreign := [name for name in present if name not in tops and any(fnmatch(name, p) for p in _RESERVED)]:
            raise UserError(
                f"{self.path} holds {some_of(foreign)}, which shardtune did not write and will not replace."
            )
        return ours

    def _listed(self) -> set[str]:
        try:
            manifest = json.loads((self.path / MANIFEST).read_text("utf-8"))
            names = [Path(name) for name in manifest["files"]] if manifest["written_by"] == "shardtune" else None
        except (OSError, ValueError, KeyError, TypeError):
            names = None
        if names is None:
            return set()
        inside = self.path.resolve()
        return {MANIFEST} | {
            str(name) for name in names if name.parts and (inside / name).parent.resolve().is_relative_to(inside)
        }

    def start(self) -> None:
        """Create the folder, and remove the files of an earlier run."""
        earlier = self._check()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            for name in earlier - {MANIFEST}:
                (self.path / name).unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):  # it still holds something
                        (self.path / parent).rmdir()
            self.claim(())

    def claim(self, names: Iterable[str]) -> None:
        """Record files as ours. Done before they are written, so that a killed run leaves none unlisted."""
        self._files.update(names)
        manifest = {"format_version": FORMAT_VERSION, "written_by": "shardtune", "files": sorted(self._files)}
        aside = self.path / f"{_STAGING}.json"
        aside.write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
        aside.replace(self.path / MANIFEST)

    def append(self, name: str, text: str) -> None:
        with self._writing():
            if name not in self._files:
                self.claim([name])
            with open(self.path / name, "a", encoding="utf-8") as file:
                file.write(text)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to write in. Its files move into place once all are complete."""
        aside = self.path / _STAGING
        with self._writing():
            shutil.rmtree(aside, ignore_errors=True)
            aside.mkdir()
            yield aside
            names = [str(path.relative_to(aside)) for path in sorted(aside.rglob("*")) if path.is_file()]
            self.claim(names)
            for name in names:
                with open(aside / name, "rb") as file:
                    os.fsync(file.fileno())
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (aside / name).replace(self.path / name)
            shutil.rmtree(aside)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error}.") from None
