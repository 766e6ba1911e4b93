"""A pretrained model's configuration, and the errors of whatever loads from a folder or the Hub."""

import copy
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import transformers
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError

from shardtune.errors import UserError, suggestion
from shardtune.hub_files import (
    ADAPTER_WEIGHTS,
    download_once,
    find_file,
    find_files,
    is_nowhere,
    is_on_the_hub,
    is_out_of_reach,
    pinned,
    weight_files,
)
from shardtune.text_files import read_text

# Without its chat template, which the tokenizer's files have as it was trained.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@contextmanager
def reading(what: str, name: str) -> Iterator[None]:
    """Report a missing or damaged model, tokenizer or adapter as the user's error."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise UserError(f"Cannot load {what}: there is no folder {name}.")
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if is_on_the_hub(name) and (
            is_out_of_reach(name, error) or isinstance(error.__cause__ or error, HFValidationError)
        ):
            raise UserError(f"Cannot load {what}: {_no_folder(name, is_out_of_reach(name, error))}") from None
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot load {what} from {name}: {reason[:400]}") from None


def _no_folder(name: str, may_be_on_the_hub: bool) -> str:
    """`models/tiny` is as good a name on the Hub as it is a path, and the libraries blame only the network."""
    near = suggestion(name, glob.glob(os.path.join(glob.escape(os.path.dirname(name)), "*")))
    hub = " If it is a name on the Hub, it is not cached here, and the Hub cannot be reached."
    return f"there is no folder {os.path.abspath(name)}.{near}{hub * may_be_on_the_hub}"


def beside_adapter(adapter: str, name: str) -> str | None:
    """The path of a file in an adapter's folder or on the Hub, if it has one."""
    with reading("the adapter", adapter):
        if not (path := find_file(adapter, None, name)) and is_nowhere(adapter):
            raise UserError(f"Cannot load the adapter or model: {_no_folder(adapter, True)}")
        return path


def adapter_folder(adapter: str) -> str:
    """A folder on this machine with the adapter's weights, for PEFT, which would ask the Hub on every rank."""
    with reading("the adapter", adapter):
        paths = weight_files(adapter, None, ADAPTER_WEIGHTS) if is_on_the_hub(adapter) else []
    return os.path.dirname(paths[0]) if paths else adapter


def adapter_json(adapter: str, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    with reading(name, adapter):
        stored: dict[str, Any] = json.loads(read_text(path)) if (path := beside_adapter(adapter, name)) else {}
    return stored


def adapter_labels(adapter: str) -> list[str]:
    """Empty unless it names them."""
    names = adapter_json(adapter, "config.json").get("id2label") or {}
    return [names[key] for key in sorted(names, key=int)]


class _Source(Protocol):
    model_name_or_path: str
    model_revision: str | None

    def pretrained_source(self) -> dict[str, Any]: ...


def pinned_source(options: _Source) -> dict[str, Any]:
    """The arguments of `from_pretrained`, at the commit that the whole job loads."""
    return options.pretrained_source() | {"revision": pinned(options.model_name_or_path, options.model_revision)}


def processor_paths(options: _Source, of_the_base: bool = False) -> list[str]:
    """Of the files with a multimodal model's processor. Those that were saved with its adapter come first."""
    adapter = not of_the_base and getattr(options, "adapter_name_or_path", None)
    with reading("the model", options.model_name_or_path):
        own = find_files(adapter, None, PROCESSOR_FILES) if adapter else []
        return own or find_files(options.model_name_or_path, options.model_revision, PROCESSOR_FILES)


def load_config(options: _Source) -> Any:
    """The Hub is asked once, since a node without a network waits at every request."""
    load = _hub_config if is_on_the_hub(options.model_name_or_path) else transformers.AutoConfig.from_pretrained
    with reading("the model", options.model_name_or_path):
        return copy.deepcopy(load(**pinned_source(options)))


@cache
def _hub_config(**source: Any) -> Any:
    name, load = source["pretrained_model_name_or_path"], cache(transformers.AutoConfig.from_pretrained)

    def download() -> None:
        with reading("the model", name):
            load(**source)

    download_once(name, source["revision"], ["config", source["trust_remote_code"]], download)
    return load(**source)


def takes_images(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def reads_both_ways(config: Any) -> bool:
    """Whether it is an encoder, such as BERT."""
    is_generative = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not is_generative and (is_masked or "AutoModelForMaskedLM" in getattr(config, "auto_map", ()))


def is_encoder(options: _Source) -> bool:
    return reads_both_ways(load_config(options))


def longest_shared_row(config: Any) -> float:
    """Rows longer than this must have a forward pass to themselves.

    LongRoPE (Phi-3) switches every row's frequencies once the longest row of the pass exceeds the original context.
    """
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return float("inf")
    return float(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
