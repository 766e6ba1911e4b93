"""Loading the base model."""

import copy
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import transformers
from transformers.utils import cached_file

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.dtypes import DTYPES
from shardtune.model.quantization import prepare_for_training, quantization_config
from shardtune.model.task_head import head_modules, poolers
from shardtune.options.data import DataOptions
from shardtune.options.model import PretrainedOptions
from shardtune.options.recipes import RecipeOptions
from shardtune.pretrained import load_config, reading, reads_both_ways
from shardtune.text_files import read_text

T = TypeVar("T", bound=PretrainedOptions)
R = TypeVar("R", bound=RecipeOptions)


def fit_cutoff(options: T, is_needed: bool = True) -> T:
    """The options, with a `cutoff_len` that the model has positions for. A tool may be given a tokenizer alone."""
    assert isinstance(options, DataOptions)
    if options.model_revision and os.path.isdir(options.model_name_or_path):
        raise UserError(f"model_revision is for Hub models, and {options.model_name_or_path} is a folder.")
    try:
        config = load_config(options)
    except UserError:
        if is_needed:
            raise
        return options
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if positions and reads_both_ways(config) and hasattr(config, "pad_token_id"):
        positions -= _unusable_positions(config, options)
    if not positions or positions < 0 or options.cutoff_len <= positions:
        return options
    say(f"The model has {positions} positions, so cutoff_len is {positions} and not {options.cutoff_len}.")
    return options.replace(cutoff_len=positions)


def _unusable_positions(config: Any, options: PretrainedOptions) -> int:
    """RoBERTa and its kin count their positions from after the padding token's id."""
    modules = empty_model(transformers.AutoModelForMaskedLM, config, options).named_modules()
    tables = (module for name, module in modules if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def empty_model(kind: Any, config: Any, options: PretrainedOptions) -> Any:
    """On the meta device."""
    with reading("the model", options.model_name_or_path), torch.device("meta"):
        return kind.from_config(copy.deepcopy(config), trust_remote_code=options.trust_remote_code)


def model_class(options: RecipeOptions, config: Any) -> Any:
    if options.recipe == "classify":
        return transformers.AutoModelForSequenceClassification
    if options.recipe != "pretrain":
        return transformers.AutoModelForCausalLM
    if getattr(config, "is_encoder_decoder", False):
        raise UserError(
            f"{options.model_name_or_path} has an encoder and a decoder, and pretrain takes one of the two."
        )
    return transformers.AutoModelForMaskedLM if reads_both_ways(config) else transformers.AutoModelForCausalLM


def follow_adapter(options: R) -> R:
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
    follows = template and options.template == "auto" and "template" not in options.hidden()
    return options.replace(template=template) if follows else options


def loading_dtype(options: RecipeOptions) -> str:
    """Frozen weights load in `dtype`, and weights that will be trained in fp32."""
    return "fp32" if options.finetuning_type == "full" else options.dtype


def load_model(options: RecipeOptions, device: torch.device) -> Any:
    """The recipe's model. A classifier's head is not yet fitted to any labels. Every rank must call this, inside
    `Cluster.partitioning()`."""
    dtype = DTYPES[loading_dtype(options)]
    placement: dict[str, Any] = {}
    if options.quantization_bit:
        kept = None
        if options.recipe == "classify":  # what is trained whole
            config = load_config(options)
            empty = empty_model(model_class(options, config), config, options)
            kept = [*head_modules(empty), *poolers(empty)]
        placement = {
            "quantization_config": quantization_config(options.quantization_bit, dtype, kept),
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


def load_unquantised(options: RecipeOptions) -> Any:
    """The model as it is stored, on the CPU."""
    return _from_pretrained(options, dtype="auto")


def _from_pretrained(options: RecipeOptions, **arguments: Any) -> Any:
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes, which on some CPUs warns of a missing inference kernel that training never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        with reading("the model", options.model_name_or_path), _quiet(options.recipe in ("classify", "pretrain")):
            model, found = model_class(options, load_config(options)).from_pretrained(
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
    missing = set(found["missing_keys"])
    if options.recipe == "classify":
        # A model that was saved for masked prediction has no pooler either.
        new = [name for name in (*head_modules(model), *poolers(model)) if any(_inside(key, name) for key in missing)]
        model.new_modules, missing = new, {key for key in missing if not any(_inside(key, name) for name in new)}
    if missing:
        names = some_of(sorted(missing), 3)
        raise UserError(f"{options.model_name_or_path} lacks weights that a {type(model).__name__} needs: {names}.")
    return model


def _inside(name: str, module: str) -> bool:
    return name.startswith(f"{module}.")


@contextmanager
def _quiet(is_wanted: bool) -> Iterator[None]:
    """Without Transformers' table of missing and unused weights, where another head than the stored one is usual."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR if is_wanted else before)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
