"""Putting an adapter on the base model, or making all its weights trainable."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora.layer import LoraLayer
from peft.utils.integrations import gather_params_ctx
from torch import Tensor

from shardtune.console import launcher_rank, say
from shardtune.errors import UserError, some_of
from shardtune.model.added_tokens import make_rows, rows_needed, train_rows, trainable_indices
from shardtune.model.base_model import load_pretrained
from shardtune.model.classes import processor_files
from shardtune.model.dtypes import DTYPES
from shardtune.model.experts import describe_experts
from shardtune.model.hf_compat import without_importing_bitsandbytes
from shardtune.model.lora import initialisation
from shardtune.model.lora.config import new_config, stored_config
from shardtune.model.lora.expert_targets import expert_names, spell_out
from shardtune.model.lora.layers import ADAPTER, is_linear_adapter, use_fused_layers
from shardtune.model.lora.targets import exclude_towers
from shardtune.model.lora.two_classes import (
    announce_classes,
    convert_config,
    name_for_both,
    own_and_other,
    stored_tensors,
)
from shardtune.model.neftune import add_neftune
from shardtune.model.quantised_experts import adapting_quantised_experts, has_quantised_experts
from shardtune.model.quantization import is_quantised
from shardtune.model.results import AdaptedModel, FullModel
from shardtune.model.rounding import kept_in_fp32, sample
from shardtune.model.spec import ModelSpec
from shardtune.model.towers import freeze_side_modules, on_the_host
from shardtune.model.vision import (
    Parts,
    Vision,
    check_continued_parts,
    frozen_paths,
    label_parameters,
    reach,
    unfrozen_parts,
    vision_sides,
)
from shardtune.options.model import splits_base
from shardtune.pretrained import load_config


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run goes on from."""

    trained: Collection[str]  # the names of the weights that it has trained
    config: dict[str, Any] | None  # of its adapter
    read: Callable[[str], Tensor]  # a tensor of its adapter. Every rank must ask for the same ones.
    needs_starting_weights: bool = True  # for the objective's reference
    has_quantised_experts: bool = False


def make_trainable(base: Any, options: ModelSpec, resumed: Resumed | None = None) -> FullModel | AdaptedModel:
    """Every rank must call this, inside `partitioning()`. `Trainer` then copies the first rank's weights."""
    if options.added_tokens:
        make_rows(base, max(options.added_tokens) + 1, options.new_tokens)
    unfrozen, vision = unfrozen_parts(base, options), options.processor and Vision(base, options.processor)
    tuned = (_whole if options.finetuning_type == "full" else _adapted)(base, options, resumed, unfrozen)
    label_parameters(base, unfrozen, options)
    tuned.base_files = options.processor.files if vision else processor_files(base, options)
    if options.neftune_noise_alpha:
        add_neftune(base, options.neftune_noise_alpha)
    if options.is_trained and (experts := describe_experts(tuned.model)):
        say(experts)
    return tuned


def _reach_the_towers(tensors: Iterable[str], base: Any, unfrozen: Parts) -> bool:
    """A checkpoint or an adapter that has weights for frozen ones goes on as it is, with the towers on the device."""
    return reach(tensors, [*frozen_paths(base, unfrozen)])


def _freeze_the_rest(base: Any, options: ModelSpec, unfrozen: Parts) -> dict[str, Tensor]:
    apart = [side.path for side in vision_sides(base)] if options.processor else []
    return freeze_side_modules(base, [part.path for own in unfrozen.values() for part in own], apart)


def _whole(base: Any, options: ModelSpec, resumed: Resumed | None, unfrozen: Parts) -> FullModel:
    if options.freeze_language_model and (options.added_tokens or hasattr(base, "score")):
        new = "the added tokens" if options.added_tokens else "the model's head"
        raise UserError(f"freeze_language_model would leave {new} untrained. Set it to false.")
    # Loading unfreezes what a model declares frozen, except under ZeRO-3. Only trained weights are saved.
    for parameter in base.parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not options.freeze_language_model)
    if unfrozen:
        for path in frozen_paths(base, unfrozen):
            base.get_submodule(path).requires_grad_(False)
        for part in (part for own in unfrozen.values() for part in own):
            part.module.requires_grad_()
    is_all_trained = resumed and _reach_the_towers(resumed.trained, base, unfrozen)
    frozen = {} if is_all_trained else _freeze_the_rest(base, options, unfrozen)
    if unfrozen:  # every rank takes part in gathering them, and the first writes them
        others = on_the_host(named for named in base.named_parameters() if not named[1].requires_grad)
        frozen |= {name: weight for name, weight in others if launcher_rank() == 0}
    dtype = DTYPES[options.dtype]
    return FullModel(base, dtype, {} if dtype == torch.float32 or options.dry_run else _samples(base, dtype), frozen)


def _adapted(base: Any, options: ModelSpec, resumed: Resumed | None, unfrozen: Parts) -> AdaptedModel:
    if resumed and resumed.has_quantised_experts and not has_quantised_experts(base):
        raise UserError("The run has quantised experts, which this script cannot load. Resume with its own recipe.")
    with_towers = _reach_the_towers(resumed.trained if resumed else (), base, unfrozen)
    if path := options.adapter_name_or_path:
        config, with_towers = _continued_config(path, base, options, unfrozen, with_towers)
        method, config.init_lora_weights = str(config.init_lora_weights).lower(), True
        indices, config.trainable_token_indices = config.trainable_token_indices, None
        tables = stored_tensors(path, base, options)[0] if config.modules_to_save else {}
        if rows := rows_needed(base, indices, tables):
            make_rows(base, rows)
    else:
        config, method = (
            new_config(base, options, resumed.config if resumed else None, with_towers, unfrozen),
            options.init_weights,
        )
    model = _inject(base, config, options.seed)
    if indices := indices if path else options.added_tokens and trainable_indices(base, options.added_tokens):
        train_rows(model, indices)
    if options.is_trained and not with_towers:
        _freeze_the_rest(base, options, unfrozen)
    if not (with_towers or unfrozen) and (classes := own_and_other(base, options)):
        name_for_both(model, *classes)
        if options.is_trained:
            announce_classes(model, *classes)
    adapted = AdaptedModel(model, DTYPES.get(options.lora_dtype, torch.float32))
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}

    if splits_base(method) or (method == "loftq" and not options.dry_run):
        _check_initialisation(base, layers, method)
    if options.dry_run:
        use_fused_layers(model, DTYPES.get(options.lora_dtype))
        return adapted
    if splits_base(method):
        # A resumed run must take out the very part that it began with, which another device would round differently.
        parts = (
            initialisation.saved_factors(layers, resumed.read)
            if resumed
            else initialisation.base_factors(layers, method)
        )
        adapted.initial = initialisation.split_base(layers, parts, adapted.dtype)
    elif method == "loftq" and (not resumed or resumed.needs_starting_weights):
        initialisation.correct_quantisation(layers, lambda: load_pretrained(options, dtype="auto"))
    if options.adapter_name_or_path:
        adapted.carried = load_adapter_weights(model, options.adapter_name_or_path, options)
    else:
        for layer in filter(is_linear_adapter, layers.values()):
            initialisation.reset_magnitude(layer)
    use_fused_layers(model, DTYPES.get(options.lora_dtype))
    return adapted


def _continued_config(path: str, base: Any, options: ModelSpec, unfrozen: Parts, with_towers: bool) -> tuple[Any, bool]:
    """That of a stored adapter, for this class of the model, and whether the towers stay in their place."""
    config = stored_config(base, options)
    if not load_config(options).sub_configs:
        return config, with_towers
    stored, source = stored_tensors(path, base, options)
    if source is not None:
        say(f"{path} was saved for the checkpoint's other class, and is converted for {type(base).__name__}.")
        convert_config(config, stored, source, base)
    if options.is_trained:
        check_continued_parts(stored, base, unfrozen, options)
    if not (with_towers := with_towers or _reach_the_towers(stored, base, unfrozen)):
        exclude_towers(config, base, unfrozen)
    return config, with_towers


def _samples(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    samples, unrounded = {}, kept_in_fp32(model, dtype)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in unrounded:
            with gather_params_ctx(parameter, modifier_rank=None):
                samples[name] = sample(parameter)
    return samples


def _inject(base: Any, config: Any, seed: int) -> Any:
    listed = None if isinstance(config.target_modules, str) or not expert_names(base) else config.target_modules
    torch.manual_seed(seed)  # PEFT draws new factors on the CPU, so they are the same on every cluster
    try:
        with warnings.catch_warnings(), without_importing_bitsandbytes(), adapting_quantised_experts(base):
            warnings.filterwarnings("ignore", message=".*(fan_in_fan_out|ensure_weight_tying)")
            warnings.filterwarnings("ignore", message=".*base_model_name_or_path.*renamed")  # from a relative path
            model = get_peft_model(base, config)
    except (ValueError, TypeError) as error:
        raise UserError(f"PEFT cannot build this adapter: {' '.join(str(error).split())[:400]}") from None
    if listed:
        spell_out(model.peft_config[ADAPTER], base, listed)
    return model


def _is_bypassed(base: Any, name: str) -> bool:
    """Mamba's mixers and Gemma 3n use these layers' weights without calling the layers."""
    owner, _, leaf = name.removeprefix("base_model.model.").rpartition(".")
    if hasattr(base.get_submodule(owner), "D"):  # a mixer, whose fused kernels take two more
        return leaf == "dt_proj" or (leaf in ("x_proj", "out_proj") and bool(find_spec("mamba_ssm")))
    return leaf == "correction_coefs"


def _check_initialisation(base: Any, layers: Mapping[str, Any], method: str) -> None:
    embeddings = base.get_input_embeddings()
    embedding_weights = set(getattr(embeddings, "original_module", embeddings).parameters())
    for name, layer in layers.items():
        if not is_linear_adapter(layer) or layer.get_base_layer().weight in embedding_weights:
            raise UserError(
                f"init_weights {method} needs linear layers with weights of their own, and {name} is not one."
            )
        if splits_base(method) and _is_bypassed(base, name):
            raise UserError(
                f"init_weights {method} would change the model: it reads the weight of {name} without its "
                "adapter. Name the other layers in target_modules."
            )
        if method == "loftq" and not is_quantised(layer.get_base_layer()):
            raise UserError(f"init_weights loftq corrects quantised layers, and {name} is not quantised.")
        initialisation.check_rank(name, layer, method)


def load_adapter_weights(model: Any, path: str, options: ModelSpec) -> dict[str, Tensor]:
    """Load a stored adapter, all of it. Returns those of its tensors that are not trained."""
    stored, _ = stored_tensors(path, model.get_base_model(), options)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.numel():
            parameter.data = parameter.data.float()  # or a half-precision copy of a saved module would round it
    embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    try:
        with gather_params_ctx([parameter for module in embeddings for parameter in module.parameters()]):
            outcome = set_peft_model_state_dict(model, dict(stored))
    except (RuntimeError, KeyError) as error:
        raise UserError(f"{path} does not fit this model: {' '.join(str(error).split())[:400]}") from None
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if wrong := [*outcome.unexpected_keys, *sorted(trainable & set(outcome.missing_keys))]:
        raise UserError(f"{path} does not fit this model. Only one of the two has {some_of(wrong, 3)}.")
    trained = get_peft_model_state_dict(model, model.state_dict(), save_embedding_layers=False)
    frozen = dict(model.named_parameters(remove_duplicate=False)).keys() - trainable
    return {name: tensor for name, tensor in stored.items() if name in frozen and name not in trained}
