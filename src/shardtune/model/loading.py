"""Loading the base model."""

import copy
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from transformers.integrations.accelerate import load_offloaded_parameter

from shardtune.console import say
from shardtune.errors import UserError, some_of
from shardtune.model.dtypes import DTYPES
from shardtune.model.fingerprint import stored_names
from shardtune.model.quantization import prepare_for_training, quantization_config
from shardtune.model.task_head import head_modules, poolers
from shardtune.options.data import DataOptions
from shardtune.options.model import PretrainedOptions
from shardtune.options.recipes import RecipeOptions
from shardtune.pretrained import adapter_json, beside_adapter, load_config, reading, reads_both_ways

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


def trained_bits(adapter: str) -> int | None:
    """Of the quantised base that an adapter was trained on."""
    stored = adapter_json(adapter, "quantization_config.json")
    return (8 if stored.get("load_in_8bit") else 4) if stored else None


def follow_adapter(options: R) -> R:
    """The options, with the quantisation and the template that a continued adapter was trained with, unless given."""
    if not (adapter := options.adapter_name_or_path):
        return options
    if "quantization_bit" not in options.model_fields_set and (bits := trained_bits(adapter)):
        say(f"{adapter} was trained on a base of {bits} bits, and so is this run.")
        options = options.replace(quantization_bit=bits)
    template = beside_adapter(adapter, "chat_template.jinja")
    follows = template and options.template == "auto" and "template" not in options.hidden()
    return options.replace(template=template) if follows else options


def loading_dtype(options: RecipeOptions) -> str:
    """Frozen weights load in `dtype`, and weights that will be trained in fp32."""
    return "fp32" if options.finetuning_type == "full" else options.dtype


def load_model(options: RecipeOptions, device: torch.device) -> Any:
    """The recipe's model. A classifier's head is not yet fitted to any labels, and a dry run's has no weights.

    Every rank must call this, inside `Cluster.partitioning()`.
    """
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
    if options.dry_run:
        config = load_config(options)
        model = empty_model(model_class(options, config), config, options).to(dtype)
        model.new_modules, model.is_quantized = [], hasattr(config, "quantization_config")
        if options.recipe == "classify" and not any("Classification" in name for name in config.architectures or ()):
            names = stored_names(options)
            lacks_pooler = bool(names) and not any("pooler" in name for name in names)
            model.new_modules = head_modules(model) + poolers(model) * lacks_pooler
    else:
        model = _from_pretrained(options, dtype=dtype, **placement)
    if getattr(model, "is_quantized", False):
        if not options.quantization_bit or options.dry_run:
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


def load_mapped(options: RecipeOptions, scratch: Path) -> Any:
    """The model as it is stored, with its weights mapped from their files and not in memory.

    Those that Transformers must rearrange, such as stacked experts, are written to `scratch` first.
    """
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    model = _from_pretrained(options, dtype="auto", device_map={"": "disk"}, offload_folder=str(scratch))
    if getattr(model, "is_quantized", False):
        raise UserError(f"{options.model_name_or_path} is stored quantised. Give the unquantised model.")
    ties = model.all_tied_weights_keys
    mapped = {
        name: torch.zeros_like(tensor, device="cpu")
        if any(_inside(name, module) for module in getattr(model, "new_modules", ()))
        else load_offloaded_parameter(model, name)
        for name, tensor in model.state_dict().items()
        if tensor.is_meta and name not in ties
    }
    for hook in filter(None, (vars(module).get("_hf_hook") for module in model.modules())):
        hook.offload = False  # or its removal would look for every weight, the missing ones too
    remove_hook_from_module(model, recurse=True)
    del model.hf_device_map
    model.load_state_dict(mapped, strict=False, assign=True)
    for name, source in ties.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, model.get_parameter(source))
    return model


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
