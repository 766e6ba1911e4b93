"""A pretrained model's configuration, and the errors of whatever loads from a folder or the Hub."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from shardtune.errors import UserError
from shardtune.text_files import read_text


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
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot load {what} from {name}: {reason[:400]}") from None


def beside_adapter(adapter: str, name: str) -> str | None:
    """The path of a file in an adapter's folder or on the Hub, if it has one."""
    with reading("the adapter", adapter):
        path: str | None = cached_file(adapter, name, _raise_exceptions_for_missing_entries=False)
    return path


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

    def pretrained_source(self) -> dict[str, Any]: ...


def load_config(options: _Source) -> Any:
    """The Hub is asked once, since a node without a network waits at every request."""
    load = transformers.AutoConfig.from_pretrained if os.path.exists(options.model_name_or_path) else _hub_config
    with reading("the model", options.model_name_or_path):
        return copy.deepcopy(load(**options.pretrained_source()))


@cache
def _hub_config(**source: Any) -> Any:
    return transformers.AutoConfig.from_pretrained(**source)


def reads_both_ways(config: Any) -> bool:
    """Whether it is an encoder, such as BERT."""
    is_generative = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return not is_generative and (is_masked or "AutoModelForMaskedLM" in getattr(config, "auto_map", ()))


def is_encoder(options: _Source) -> bool:
    return reads_both_ways(load_config(options))
