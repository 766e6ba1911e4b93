"""Loading the base model."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn
from transformers.integrations import is_deepspeed_zero3_enabled

from shardtune.errors import UserError, some_of
from shardtune.hub_files import MODEL_WEIGHTS, find_files, is_on_the_hub, weight_files
from shardtune.model.classes import next_token_class
from shardtune.model.classifier_head import head_modules, poolers
from shardtune.model.dtypes import DTYPES
from shardtune.model.experts import remake_expert_weights
from shardtune.model.hf_compat import (
    forget_unused_renamings,
    is_loaded,
    opening_files_with,
    transposing_by_whole_shapes,
    weightless,
    without_warming_up,
)
from shardtune.model.quantised_experts import quantising_on_arrival
from shardtune.model.quantization import is_packed, prepare_for_training, quantization_config
from shardtune.model.spec import ModelSpec
from shardtune.model.stored import stored_names
from shardtune.model.stored_quantisation import dequantising, held_bits, is_stored_quantised, loading_arguments
from shardtune.model.towers import is_inside, side_modules
from shardtune.model.unmapped import UnmappedFile
from shardtune.options.model import PretrainedOptions
from shardtune.pretrained import load_config, pinned_source, reading, reads_both_ways

_READ_DIRECTLY = {"gemma3n_text": ["correction_coefs", "prediction_coefs"], "mamba": ["dt_proj"]}
# What Transformers looks for beside the weights and the config.
_OPTIONAL_FILES = ("adapter_config.json", "generation_config.json", "custom_generate/generate.py")


def empty_model(kind: Any, options: PretrainedOptions) -> Any:
    """On the meta device."""
    config = load_config(options)
    with reading("the model", options.model_name_or_path), weightless():
        return _auto_class(kind, options).from_config(config, trust_remote_code=options.trust_remote_code)


def _auto_class(kind: Any, options: PretrainedOptions) -> Any:
    """A task that asks for a causal language model gets the class that the checkpoint names, multimodal or not."""
    config = load_config(options)
    if kind is transformers.AutoModelForCausalLM:
        return next_token_class(config, getattr(options, "text_only", False))
    known = getattr(kind, "_model_mapping", None)
    if known is not None and type(config) not in known and kind.__name__ not in getattr(config, "auto_map", ()):
        raise UserError(
            f"This recipe needs {kind.__name__}, which has no class for {config.model_type} models such as "
            f"{options.model_name_or_path}. Choose another model, or train this one with the recipe sft."
        )
    return kind


def language_model_class(config: Any) -> Any:
    """Transformers' class for a decoder's next token, or for an encoder's masked tokens."""
    return transformers.AutoModelForMaskedLM if reads_both_ways(config) else transformers.AutoModelForCausalLM


def load_model(options: ModelSpec, device: torch.device) -> Any:
    """A classifier's head is not yet fitted to any labels, and a dry run's has no weights.

    Every rank must call this, inside `partitioning()`.
    """
    if options.text_only and options.model_class is not transformers.AutoModelForCausalLM:
        raise UserError("text_only chooses the class of a causal language model, and this recipe loads another.")
    options, dtype = options.model_copy(update={"quantization_bit": held_bits(options)}), DTYPES[options.loading_dtype]
    if options.dry_run:
        model = _without_weights(options).to(dtype)
    elif options.quantization_bit:
        model = _quantised(options, dtype, device)
    elif is_deepspeed_zero3_enabled():
        with _a_tensor_at_a_time():
            model = load_pretrained(options, dtype=dtype)
    elif options.finetuning_type == "full" and device.type != "cpu":  # an fp32 copy for each rank would fill the host
        model = load_pretrained(options, dtype=dtype, device_map={"": device})
    else:
        model = load_pretrained(options, dtype=dtype)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{type(model).__name__} does not support gradient_checkpointing.")
        offloads = options.activation_offload and device.type != "cpu"
        model.activation_checkpointing_enable({"use_reentrant": False}, offload=offloads)
        if options.processor:  # which would run a backward pass through a frozen tower
            model.disable_input_require_grads()
    else:
        remake_expert_weights(model)
    return model


def quantises_experts(options: ModelSpec) -> bool:
    return bool(options.quantization_bit) and options.quantises_experts and not is_stored_quantised(options)


def partitioned_on_arrival(options: ModelSpec) -> Callable[[nn.Parameter], bool] | None:
    """Of a quantised model, its matrices. Not tied embeddings, which Transformers may compare with the head."""
    if not (options.quantization_bit or is_stored_quantised(options)):
        return None
    config = load_config(options)
    is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, config.get_text_config()))
    words = getattr(config.get_text_config(), "vocab_size", None) if is_tied else None
    waits = quantises_experts(options)

    def is_wanted(weight: nn.Parameter) -> bool:
        is_yet_to_be_quantised = waits and weight.ndim == 3 and weight.requires_grad
        is_matrix = is_loaded(weight) and weight.ndim > 1 and len(weight) != words
        return is_packed(weight) or (is_matrix and not is_yet_to_be_quantised)

    return is_wanted


@contextmanager
def _a_tensor_at_a_time() -> Iterator[None]:
    with (
        opening_files_with(UnmappedFile),
        transposing_by_whole_shapes(),
        without_warming_up() if is_deepspeed_zero3_enabled() else nullcontext(),
    ):
        yield


def _quantised(options: ModelSpec, dtype: torch.dtype, device: torch.device) -> Any:
    assert options.quantization_bit
    placement = None if is_deepspeed_zero3_enabled() else {"": device}  # ZeRO-3 has chosen the current device
    bits, levels, empty = options.quantization_bit, options.quantization_type, _without_weights(options)
    if is_stored_quantised(options):
        settings = loading_arguments(options, dtype, empty.new_modules)
    else:
        kept, is_double = _unquantised(options, empty), options.double_quantization
        settings = {"quantization_config": quantization_config(bits, dtype, kept, levels, is_double)}
    with (
        _a_tensor_at_a_time(),
        quantising_on_arrival(empty, bits, levels) if quantises_experts(options) else nullcontext(),
    ):
        model = load_pretrained(options, dtype=dtype, device_map=placement, **settings)
    prepare_for_training(model, device)
    return model


def _unquantised(options: ModelSpec, empty: Any) -> list[str] | None:
    """What is trained whole, towers, and the layers whose weights the model reads itself. None means the head."""
    kept = [
        *_READ_DIRECTLY.get(empty.config.get_text_config().model_type, []),
        *(side.path for side in side_modules(empty)),
    ]
    if options.is_classifier:
        return [*head_modules(empty), *poolers(empty), *kept]
    return ["lm_head", *kept] if kept else None


def _without_weights(options: ModelSpec) -> Any:
    """What `load_pretrained` would give, as far as the config and the names in the files at hand can tell."""
    model = empty_model(options.model_class, options)
    model.is_classifier = options.is_classifier
    model.new_modules = []
    if options.is_classifier and not any("Classification" in name for name in model.config.architectures or ()):
        names = stored_names(options)
        lacks_pooler = bool(names) and not any("pooler" in name for name in names)
        model.new_modules = head_modules(model) + poolers(model) * lacks_pooler
    return model


def load_pretrained(options: ModelSpec, **arguments: Any) -> Any:
    """All of it: only a classifier's head may lack weights, and the model's `new_modules` then names those parts."""
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes, which on some CPUs warns of a missing inference kernel that training never uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    is_other_head = options.model_class is not transformers.AutoModelForCausalLM
    if load_config(options).sub_configs:
        # This imports the classes of its parts. One that is imported inside ZeRO-3's loading loses its decorators.
        empty_model(options.model_class, options)
    arguments |= {} if "config" in arguments else loading_arguments(options, arguments.get("dtype"))
    try:
        with reading("the model", options.model_name_or_path), _quiet(is_other_head), dequantising(options):
            _download(options)
            model, found = _auto_class(options.model_class, options).from_pretrained(
                **pinned_source(options),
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
    forget_unused_renamings(model)
    missing = set(found["missing_keys"])
    if options.is_classifier:
        # A model that was saved for masked prediction has no pooler either.
        new = [name for name in (*head_modules(model), *poolers(model)) if any(is_inside(key, name) for key in missing)]
        model.new_modules, missing = new, {key for key in missing if not any(is_inside(key, name) for name in new)}
    if missing:
        names = some_of(sorted(missing), 3)
        raise UserError(f"{options.model_name_or_path} lacks weights that a {type(model).__name__} needs: {names}.")
    model.is_classifier = options.is_classifier
    return model


def _download(options: PretrainedOptions) -> None:
    """Ahead of loading, which under ZeRO-3 no rank can do while the others wait."""
    if is_on_the_hub(options.model_name_or_path):
        weight_files(options.model_name_or_path, options.model_revision, MODEL_WEIGHTS)
        find_files(options.model_name_or_path, options.model_revision, _OPTIONAL_FILES)


@contextmanager
def _quiet(is_wanted: bool) -> Iterator[None]:
    """Without Transformers' table of missing and unused weights, where another head than the stored one is usual."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR if is_wanted else before)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)
