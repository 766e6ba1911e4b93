"""Where the shipped recipes, launch files and examples are, in a checkout and in an installed package."""

from pathlib import Path

from shardtune.errors import UserError, suggestion

_FOLDERS = ("train", "data_tools", "launch", "ds_configs", "slurm", "examples")
_PACKAGE = Path(__file__).resolve().parent


def _root() -> Path:
    installed = _PACKAGE / "_assets"
    return installed if installed.is_dir() else _PACKAGE.parents[1]


def shipped_files(folder: str) -> list[Path]:
    """The files of one shipped folder."""
    return sorted(path for path in (_root() / folder).iterdir() if path.is_file())


def shipped_scripts(folder: str) -> dict[str, Path]:
    return {path.stem: path for path in shipped_files(folder) if path.suffix == ".py"}


def shipped_path(name: str) -> Path:
    """The place of a shipped file or folder, named as in the repository: `launch/cpu.yaml`."""
    known = [*_FOLDERS, *(f"{folder}/{path.name}" for folder in _FOLDERS for path in shipped_files(folder))]
    if Path(name).as_posix() not in known:
        raise UserError(f"shardtune ships no {name!r}.{suggestion(name, known)} Its folders: {', '.join(_FOLDERS)}.")
    return _root() / name
