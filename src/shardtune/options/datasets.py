"""What a name in `dataset` stands for: an entry of LLaMA-Factory's registry, files, or a data set on the Hub."""

import glob
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardtune.errors import UserError, suggestion
from shardtune.text_files import read_text

REGISTRY = "dataset_info.json"
_COLUMNS = (
    *("prompt", "query", "response", "system", "history", "messages", "tools"),
    *("chosen", "rejected", "text", "text_pair", "label", "images"),
)
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|text)(\.(gz|bz2|xz))?$|\.gz$", re.IGNORECASE)
_TAGS = ("role", "content", "user", "assistant", "observation", "function", "system")
_PARTS = re.compile(r"(?P<path>.+?)(?::(?P<subset>[^:/]*)(?::(?P<split>[^:/]*))?)?", re.DOTALL)
_HUB = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?")
_ENTRY_KEYS = {
    *("file_name", "hf_hub_url", "formatting", "ranking", "columns", "tags"),
    *("subset", "split", "folder", "revision", "num_samples"),
    *("ms_hub_url", "om_hub_url", "file_sha1"),  # mirrors of the same data, and a retired checksum
}


@dataclass(frozen=True)
class Location:
    path: str  # a file, a folder or a glob; or a name on the Hub
    is_local: bool = True
    subset: str | None = None
    split: str | None = None
    folder: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Entry:
    location: Location
    is_registered: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    num_samples: int | None = None
    is_ranking: bool = False
    is_feedback: bool = False


def matches(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))


def read_registry(folder: str | None) -> dict[str, Any]:
    if folder is None or not os.path.isfile(path := os.path.join(folder, REGISTRY)):
        return {}
    try:
        registry = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(registry, dict):
        raise UserError(f"{path} should be a JSON object, with an entry for each data set.")
    return registry


def locate(name: str, folder: str | None) -> Entry:
    """The registry comes first, then `folder`, the working directory and the Hub."""
    registry = read_registry(folder)
    if folder is not None and name in registry:
        try:
            return _entry(registry[name], folder)
        except UserError as error:
            raise UserError(f"{name} in {os.path.join(folder, REGISTRY)} {error}") from None
    parts = _PARTS.fullmatch(name)
    assert parts
    part = Location(parts["path"], True, parts["subset"] or None, parts["split"] or None)
    for location in (Location(name), part):
        for base in (folder or "", ""):
            if matches(path := os.path.join(base, os.path.expanduser(location.path))):
                return Entry(replace(location, path=path))
    if (hub := _HUB.fullmatch(part.path)) and not DATA_FILE.search(part.path):
        return Entry(replace(part, path=hub["path"], is_local=False, revision=hub["revision"]))
    looked = f", and no such name in {os.path.join(folder, REGISTRY)}" if folder and registry else ""
    hint = "" if "." in name or folder else f" For a name in LLaMA-Factory's {REGISTRY}, give dataset_dir."
    raise UserError(f"there is no file {os.path.abspath(name)}{looked}.{suggestion(name, registry)}{hint}")


def from_any_folder(name: str, folder: str | None) -> str:
    """The name, in a form that does not depend on the working directory."""
    entry = locate(name, folder)
    if entry.is_registered or not (place := entry.location).is_local:
        return name
    return f"{os.path.abspath(place.path)}:{place.subset or ''}:{place.split or ''}".rstrip(":")


def _entry(entry: Any, folder: str) -> Entry:
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key, {}), dict) for key in ("columns", "tags")):
        raise UserError("should be a JSON object, as should its columns and tags.")
    columns = {role: name for role, name in entry.get("columns", {}).items() if name}
    tags = {key.removesuffix("_tag"): str(value) for key, value in entry.get("tags", {}).items() if value}
    is_feedback = "kto_tag" in columns
    columns = {"label" if role == "kto_tag" else role: name for role, name in columns.items()}
    is_ranking = bool(entry.get("ranking") or {"chosen", "rejected"} & columns.keys())
    if media := {"videos", "audios"} & columns.keys():
        raise UserError(f"has {', '.join(sorted(media))}, and only text and images can be trained.")
    for given, known in ((entry, _ENTRY_KEYS), (columns, _COLUMNS), (tags, _TAGS)):
        if unknown := [key for key in given if key not in known]:
            raise UserError(f"has {unknown[0]}, which shardtune cannot honour.{suggestion(unknown[0], known)}")
    texts = [entry.get(key) for key in ("file_name", "hf_hub_url", "subset", "split", "folder", "revision")]
    if not all(isinstance(text, str | None) for text in (*texts, *columns.values())):
        raise UserError("has a name that is not text.")
    if (formatting := entry.get("formatting", "alpaca")) not in ("alpaca", "sharegpt", "openai"):
        raise UserError(f"has the formatting {formatting}, which is not alpaca, sharegpt or openai.")
    if formatting != "alpaca":
        columns = {role: name for role, name in columns.items() if role not in ("prompt", "query", "response")}
    elif "prompt" in columns or "query" in entry.get("columns", {}):  # there, no other field joins the prompt
        columns["query"] = entry["columns"].get("query", "input") or ""
    if (count := entry.get("num_samples")) is not None and not (isinstance(count, int) and count > 0):
        raise UserError("has a num_samples that is not a positive whole number.")

    file_name, hub_name, subset, split, subfolder, revision = texts
    if not (hub_name or file_name):
        raise UserError("has neither file_name nor hf_hub_url.")
    path = hub_name or os.path.join(folder, str(file_name))
    if not hub_name and not matches(path):
        raise UserError(f"names {path}, and there is no such file.")
    # LLaMA-Factory reads the split `train` unless told otherwise, and calls a plain file's only split so.
    split = None if split == "train" and os.path.isfile(path) else split or ("train" if hub_name else None)
    location = Location(path, not hub_name or os.path.isdir(path), subset, split, subfolder, revision)
    return Entry(location, True, columns, tags, count, is_ranking, is_feedback)
