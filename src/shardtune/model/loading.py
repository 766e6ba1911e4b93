"""Loading the tokenizer, the configuration and the base model."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.dtypes import DTYPES
from shardtune.model.quantization import prepare_for_training, quantization_config
from shardtune.options.sft import SftOptions


@contextmanager
def reading(what: str, name: str) -> Iterator[None]:
    """Report a missing or damaged model, tokenizer or adapter as the user's error."""
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise UserError(f"Cannot load {what}: there is no folder {name}.")
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        reason = " ".join(str(error).split())
        raise UserError(f"Cannot load {what} from {name}: {reason[:400]}") from None


def _source(options: SftOptions) -> dict[str, Any]:
    return {
        "pretrained_model_name_or_path": options.model_name_or_path,
        "revision": options.model_revision or "main",
        "trust_remote_code": options.trust_remote_code,
    }


def load_tokenizer(options: SftOptions) -> Any:
    with reading("the tokenizer", options.model_name_or_path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(**_source(options))
    # Given a folder without tokenizer files, Transformers builds a tokenizer that knows its special tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"{options.model_name_or_path} has no tokenizer files.")
    return tokenizer


def fit_cutoff(options: SftOptions) -> SftOptions:
    """The options, with a `cutoff_len` that the model has positions for."""
    if options.model_revision and os.path.isdir(options.model_name_or_path):
        raise UserError(f"model_revision is for Hub models, and {options.model_name_or_path} is a folder.")
    with reading("the model", options.model_name_or_path):
        config = transformers.AutoConfig.from_pretrained(**_source(options))
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0 or options.cutoff_len <= positions:
        return options
    say(f"The model has {positions} positions, so cutoff_len is {positions} and not {options.cutoff_len}.")
    return options.replace(cutoff_len=positions)


def loading_dtype(options: SftOptions) -> str:
    """Frozen weights load in `dtype`, and weights that will be trained in fp32."""
    return "fp32" if options.finetuning_type == "full" else options.dtype


def load_model(options: SftOptions, device: torch.device) -> Any:
    """The causal language model. Every rank must call this, inside `Cluster.partitioning()`."""
    dtype = DTYPES[loading_dtype(options)]
    placement: dict[str, Any] = {}
    if options.quantization_bit:
        placement = {
            "quantization_config": quantization_config(options.quantization_bit, dtype),
            "device_map": {"": device},
        }
    model = _from_pretrained(options, dtype=dtype, **placement)
    if getattr(model, "is_quantized", False):
        if not options.quantization_bit:
            raise UserError(
                f"{options.model_name_or_path} is stored quantised. Use the unquantised model, with quantization_bit."
            )
        prepare_for_training(model)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{type(model).__name__} does not support gradient_checkpointing.")
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model


def load_unquantised(options: SftOptions) -> Any:
    """The model as it is stored, on the CPU."""
    return _from_pretrained(options, dtype="auto")


def _from_pretrained(options: SftOptions, **arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes, which on some CPUs warns of a missing inference kernel that training never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with reading("the model", options.model_name_or_path):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            **_source(options), **arguments, output_loading_info=True
        )
    if found["missing_keys"]:
        missing = some_of(sorted(found["missing_keys"]), 3)
        raise UserError(f"{options.model_name_or_path} lacks weights that a {type(model).__name__} needs: {missing}.")
    return model
