"""Loading the tokenizer, the configuration and the base model."""

import json
import logging
import os
import re
from typing import Any, TypeVar

import torch
import transformers
from transformers.utils import cached_file

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.dtypes import DTYPES
from shardtune.model.quantization import prepare_for_training, quantization_config
from shardtune.options.data import DataOptions
from shardtune.options.model import PretrainedOptions
from shardtune.options.sft import SftOptions
from shardtune.pretrained import reading
from shardtune.text_files import read_text

T = TypeVar("T", bound=PretrainedOptions)


def fit_cutoff(options: T, is_needed: bool = True) -> T:
    """The options, with a `cutoff_len` that the model has positions for. A tool may be given a tokenizer alone."""
    assert isinstance(options, DataOptions)
    if options.model_revision and os.path.isdir(options.model_name_or_path):
        raise UserError(f"model_revision is for Hub models, and {options.model_name_or_path} is a folder.")
    try:
        with reading("the model", options.model_name_or_path):
            config = transformers.AutoConfig.from_pretrained(**options.pretrained_source())
    except UserError:
        if is_needed:
            raise
        return options
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0 or options.cutoff_len <= positions:
        return options
    say(f"The model has {positions} positions, so cutoff_len is {positions} and not {options.cutoff_len}.")
    return options.replace(cutoff_len=positions)


def follow_adapter(options: SftOptions) -> SftOptions:
    """The options, with the quantisation and the template that a continued adapter was trained with, unless given."""
    if not (adapter := options.adapter_name_or_path):
        return options
    with reading("the adapter", adapter):
        quantization, template = (
            cached_file(adapter, name, _raise_exceptions_for_missing_entries=False)
            for name in ("quantization_config.json", "chat_template.jinja")
        )
        if quantization and "quantization_bit" not in options.model_fields_set:
            bits = 8 if json.loads(read_text(quantization)).get("load_in_8bit") else 4
            say(f"{adapter} was trained on a base of {bits} bits, and so is this run.")
            options = options.replace(quantization_bit=bits)
    return options.replace(template=template) if template and options.template == "auto" else options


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
    try:
        with reading("the model", options.model_name_or_path):
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                **options.pretrained_source(),
                **arguments,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                # On a GPU it would fetch kernels from the Hub, and fail on a node that has no network.
                use_kernels=False,
            )
        mismatched = [name for name, *_ in found["mismatched_keys"]]
    except RuntimeError as error:  # how Transformers reports them under ZeRO-3
        if not (mismatched := re.findall(r"size mismatch for (\S+):", str(error))):
            raise
    if mismatched:
        wrong = some_of(sorted(mismatched), 3)
        raise UserError(f"The weights of {options.model_name_or_path} do not have the sizes in its config: {wrong}.")
    # Saving reverses these renamings. Under ZeRO-3 Transformers also keeps those that the files did not need.
    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    if found["missing_keys"]:
        missing = some_of(sorted(found["missing_keys"]), 3)
        raise UserError(f"{options.model_name_or_path} lacks weights that a {type(model).__name__} needs: {missing}.")
    return model
