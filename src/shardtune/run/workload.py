"""The counts that the memory plan needs, from a model that has no weights and from the data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from peft.tuners.lora.layer import ParamWrapper
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardtune.averaging.exact import copies_held
from shardtune.data.loading import Examples
from shardtune.distributed.host_memory import Loading
from shardtune.distributed.memory import RESIDENT_TENSOR, RESIDENT_TOTAL, Workload
from shardtune.engine.budget import tokens_on_a_cpu
from shardtune.engine.timeline import Timeline
from shardtune.model.capabilities import capabilities_in_use
from shardtune.model.classifier_head import head_modules, poolers
from shardtune.model.dtypes import DTYPES
from shardtune.model.fast.chunked_loss import ACCELERATOR_CHUNK, CHUNK
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.image_features import MOST_VALUES
from shardtune.model.fast.token_split import heads_sent
from shardtune.model.fast.tower_costs import TowerCosts
from shardtune.model.gather_units import gathered_with
from shardtune.model.inherited import inherits_quantised_experts
from shardtune.model.lora.dropout import table_bytes
from shardtune.model.lora.factors import trained_adapters
from shardtune.model.lora.layers import ADAPTER, dropout_of, is_linear_adapter
from shardtune.model.quantised_experts import BLOCK, quantisable_stacks
from shardtune.model.spec import ModelSpec
from shardtune.model.stored_quantisation import foreign_bits, is_stored_quantised
from shardtune.model.towers import text_modules
from shardtune.model.vision import Vision, vision_of
from shardtune.objectives.tokens import TokenObjective, unwrapped
from shardtune.optim.groups import Group
from shardtune.options.model import TuningOptions
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.pretrained import load_config, reads_both_ways
from shardtune.run.heap import HEAP_GAPS
from shardtune.shapes import count_elements

_DIVERGENCE_COPIES = 3  # of a usual chunk's logits in fp32: about twelve of a chunk that is a quarter as large
_WIDTHS_IN_A_LAYER = 12  # what is alive at once without a gradient, mostly in the MLP, as hidden states


def workload(
    options: RecipeOptions,
    sharding: Sharding,
    data: Examples,
    timeline: Timeline,
    model: Any,
    objective: TokenObjective,
    groups: Sequence[Group],
    others: Sequence[tuple[Any, ModelSpec]] = (),
) -> Workload:
    base, size = unwrapped(model), DTYPES[options.dtype].itemsize
    split, bits = options.sequence_parallel_size, options.quantization_bit or foreign_bits(options)
    quantised = _quantised(base, options) if bits else {}
    frozen, scales = _frozen_bytes(base, quantised, _loaded_size(options), bits or 0, options.double_quantization)
    trained = [parameter for parameter in base.parameters() if parameter.requires_grad]
    longest, longest_evaluated, step_tokens = _token_counts(options, data)
    logits_per_token, logits_per_pass = _logit_bytes(options, base, objective)
    pass_bytes = logits_per_pass + _summed_experts(base, size) + _dequantised(quantised, size)
    pass_bytes += table_bytes(size) * any(map(dropout_of, filter(is_linear_adapter, base.modules())))

    offloaded = TokenCosts.of(base, objective.fused, size, options.activation_offload).checkpoint_bytes
    offloaded *= bool(options.gpus_per_node)

    def token_bytes(length: int, checkpoints: bool) -> float:
        costs = TokenCosts.of(base, objective.fused, size, checkpoints, -(-length // split))
        return (
            costs.rough_bytes
            + size * _traded(base, split, checkpoints)
            + costs.bytes_per_key * min(length, options.cutoff_len)
            + logits_per_token
        )

    layer = max((gathered_with(module) for module in base.modules()), key=count_elements)
    grown, snapshots = _exact_average(model, options, timeline)
    work = Workload(
        groups=[[parameter.numel() for parameter in group["params"]] for group in groups],
        frozen=count_elements(frozen),
        frozen_bytes=sum(frozen.values()) + scales,
        unsharded_bytes=scales,
        largest_bytes=max([*frozen.values(), *(4 * parameter.numel() for parameter in trained)]),
        optim=options.optim,
        averages=(tails := options.averages + options.finds_its_window),
        token_bytes=token_bytes(longest, options.gradient_checkpointing) - offloaded,
        offloaded_token_bytes=offloaded,
        pass_bytes=(*(pass_bytes + copied for copied in _autocast_copies(base, options)),),
        longest_row=longest,
        step_tokens=step_tokens,
        tokens_on_a_cpu=tokens_on_a_cpu(model),
        # It keeps even less than gradient checkpointing does.
        evaluation_bytes=max(
            longest_evaluated / split * (token_bytes(longest_evaluated, True) - offloaded),
            _generating_bytes(options, base, longest_evaluated, size),
        ),
        resident_bytes=_resident_bytes(frozen, trained, sharding),
        bucket=sharding.setting("reduce_bucket_size"),
        layer=sum(min(p.numel(), math.ceil(frozen.get(p, p.numel()))) for p in layer),  # 4-bit weights count in bytes
        layer_bytes=sum(frozen.get(p, 4 * p.numel()) for p in layer),
        most_gathered=sharding.setting("max_live_parameters"),
        deepspeed_prefetches=bool(sharding.setting("prefetch_bucket_size")) or not objective.runs_same_modules(),
        gaps=0 if options.gpus_per_node or options.quantization_bit else HEAP_GAPS,
        sequence_size=split,
        offloads_optimizer=sharding.offloads("optimizer"),
        offloads_weights=sharding.offloads("param"),
        node_size=sharding.node_size,
        grown_bytes=grown,
        snapshot_bytes=snapshots * tails + options.load_best_model_at_end * (snapshots + 4 * count_elements(trained)),
    )
    if vision := vision_of(base):
        work = _with_images(work, options, data, base, vision)
    for other, spec in others:
        work = _with_frozen_model(work, options, other, spec)
    return work


def _loaded_size(options: RecipeOptions) -> int:
    return DTYPES[ModelSpec.of(options, None).loading_dtype].itemsize


def _with_images(work: Workload, options: RecipeOptions, data: Examples, model: Any, vision: Vision) -> Workload:
    """A frozen tower is whole on every rank, and takes one image at a time or a few small ones."""
    size, costs = DTYPES[options.dtype].itemsize, TowerCosts.of(model, vision, options.gradient_checkpointing)
    count = count_elements(weight for module in vision.set_aside for weight in module.parameters())
    whole = count * _loaded_size(options)
    largest = densest = 0.0
    for image in (image for rows in (data.train, data.evaluation) for images in rows.images() for image in images):
        largest, densest = max(largest, costs.patches(image)), max(densest, costs.patches(image) / image.features)
    passing = size * costs.passing_per_patch * max(largest, MOST_VALUES / costs.patch_values)
    passing += size * costs.held_per_patch * densest * work.longest_row  # further rows count as tokens of the budget
    return replace(
        work,
        frozen=work.frozen + count,
        frozen_bytes=work.frozen_bytes + whole,
        unsharded_bytes=work.unsharded_bytes + whole,
        pass_bytes=(*(own + passing for own in work.pass_bytes),),
    )


def _with_frozen_model(work: Workload, options: RecipeOptions, model: Any, spec: ModelSpec) -> Workload:
    """A teacher's head is gathered beside the student's. A reference counts too, though it is gone by step 1."""
    base, size, bits = unwrapped(model), DTYPES[options.dtype].itemsize, spec.quantization_bit or foreign_bits(spec)
    quantised = _quantised(base, spec) if bits else {}
    frozen, scales = _frozen_bytes(base, quantised, size, bits or 0, spec.double_quantization)
    layer = max(sum(frozen[one] for one in gathered_with(module)) for module in base.modules())
    logits = _DIVERGENCE_COPIES * 4 * base.config.get_text_config().vocab_size
    passing = _dequantised(quantised, size) + logits * (ACCELERATOR_CHUNK if options.gpus_per_node else CHUNK)
    return replace(
        work,
        frozen_bytes=work.frozen_bytes + sum(frozen.values()) + scales,
        unsharded_bytes=work.unsharded_bytes + scales,
        pass_bytes=(work.pass_bytes[0] + passing, work.pass_bytes[1] + passing + 2 * layer),
    )


def loading_of(options: RecipeOptions, model: Any, others: Sequence[Any] = ()) -> Loading:
    """Files whose config names no precision are taken to be fp32."""
    parameters = [*unwrapped(model).parameters()]
    with_towers = {p for p in unwrapped(model).state_dict(keep_vars=True).values() if isinstance(p, nn.Parameter)}
    named = getattr(load_config(options), "dtype", None)
    stored = named.itemsize if isinstance(named, torch.dtype) else 4
    loaded = _loaded_size(options)
    return Loading(
        files=stored * count_elements(with_towers) * (not options.quantization_bit and options.zero_stage != 3),
        whole=sum(parameter.numel() * (4 if parameter.requires_grad else loaded) for parameter in with_towers)
        + DTYPES[options.dtype].itemsize * sum(count_elements(other.parameters()) for other in others),
        goes_to_the_device=bool(options.quantization_bit) or options.finetuning_type == "full",
        largest=stored * max(parameter.numel() for parameter in parameters),
        kept=loaded
        * count_elements(p for p in with_towers if not p.requires_grad)
        * (options.finetuning_type == "full"),
    )


def _frozen_bytes(
    model: Any, quantised: dict[nn.Parameter, nn.Module], size: int, bits: int, is_double: bool
) -> tuple[dict[nn.Parameter, float], float]:
    """Of each frozen tensor, and of the quantised linear layers' scales, which ZeRO-3 leaves whole."""
    each = {p: p.numel() * (bits / 8 if p in quantised else size) for p in model.parameters() if not p.requires_grad}
    scales = 0.0
    for weight, layer in quantised.items():
        if weight.ndim == 3:  # a stack has a float for each block or row
            each[weight] += 4 * weight.numel() / (BLOCK if bits == 4 else weight.shape[2])
        elif bits == 4:  # a float for each block, or a byte, and a float for 256 of those
            scales += weight.numel() / BLOCK * (1 + 4 / 256 if is_double else 4)
        else:
            scales += 4 * weight.shape[isinstance(layer, Conv1D)]
    return each, scales


def _dequantised(quantised: dict[nn.Parameter, nn.Module], size: int) -> float:
    """One module's weights, and while the next are made, those before."""
    modules = Counter[nn.Module]()
    for weight, module in quantised.items():
        modules[module] += weight.numel()
    return 2 * size * max(modules.values(), default=0)


def _traded(model: Any, ranks: int, checkpoints: bool) -> float:
    """The elements that sequence parallelism adds for a token: copies of heads, and attention's output once more."""
    if ranks == 1:
        return 0
    config = model.config.get_text_config()
    heads, keys = config.num_attention_heads, getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    queries, per_key = heads_sent(heads, keys, ranks)
    added = 2 * queries - heads + 2 * (queries // per_key - keys)
    in_transit = 2 * queries
    layers = 1 if checkpoints else config.num_hidden_layers
    return float((added * layers + in_transit) * (getattr(config, "head_dim", None) or config.hidden_size // heads))


def _token_counts(options: RecipeOptions, data: Examples) -> tuple[int, int, int]:
    """Of the longest training row, of the longest evaluation row, and of a mean step."""
    cutoff, rows = options.cutoff_len * data.row_format.sequences_per_row, options.global_batch_size or 1
    lengths = np.minimum(data.train.full_lengths(), cutoff)
    mean = data.train.token_counts(cutoff).mean() if len(lengths) else cutoff
    evaluated = min(int(data.evaluation.full_lengths().max(initial=0)), cutoff)
    if data.stream:
        return cutoff, evaluated, math.ceil(mean * rows)
    return int(lengths.max()), evaluated, math.ceil(mean * min(rows, len(lengths)))


def _autocast_copies(model: nn.Module, options: RecipeOptions) -> tuple[float, float]:
    """A pass keeps a half-precision copy of each trained matrix: below stage 3, and in it, which releases most."""
    if options.finetuning_type != "full" or (size := DTYPES[options.dtype].itemsize) == 4:
        return 0, 0
    released = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Embedding)}
    return size * count_elements(model.parameters()), size * count_elements({*model.parameters()} - released)


def _resident_bytes(frozen: dict[nn.Parameter, float], trained: list[nn.Parameter], sharding: Sharding) -> float:
    """What ZeRO-3 leaves whole on every rank."""
    if (threshold := sharding.setting("param_persistence_threshold")) is None:
        return 4 * min(count_elements(p for p in trained if p.numel() <= RESIDENT_TENSOR), RESIDENT_TOTAL)
    small = sum(size for p, size in frozen.items() if p.numel() <= threshold)
    return small + 4 * count_elements(p for p in trained if p.numel() <= threshold)


def _logit_bytes(options: RecipeOptions, model: Any, objective: TokenObjective) -> tuple[float, float]:
    """For each token, and for a pass of any size. A word has a logit, its fp32 copy and their gradients."""
    words, size = objective.vocabulary * (not model.is_classifier), DTYPES[options.dtype].itemsize
    if objective.is_fast and reads_both_ways(model.config):
        return words * (2 * size + 8) * getattr(options, "mlm_probability", 0), 0
    if "chunked_loss" not in capabilities_in_use(model):
        return words * (2 * size + 8), 0
    return 0, words * (ACCELERATOR_CHUNK if options.gpus_per_node else CHUNK) * (4 if size == 4 else 4 + 2 * size)


def _summed_experts(model: nn.Module, size: int) -> float:
    """One layer's stacks with their adapters added, and the gradient of those."""
    stacks = Counter[nn.Module]()
    for layer in model.modules():
        if isinstance(layer, ParamWrapper):
            stacks[layer.get_base_layer()] += layer.get_param().numel()
    return 2 * size * max(stacks.values(), default=0)


def _generating_bytes(options: RecipeOptions, model: Any, prompt: int, size: int) -> float:
    """A batch's keys and values, as if every layer kept all of them, and one layer's work on its prompts."""
    if not options.predict_with_generate:
        return 0
    config = model.config.get_text_config()
    heads, width = getattr(config, "num_attention_heads", 1), config.hidden_size
    keys = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width / heads
    )
    cached = 2 * config.num_hidden_layers * keys * (prompt + options.max_new_tokens)
    return float(options.per_device_eval_batch_size * size * (cached + _WIDTHS_IN_A_LAYER * width * prompt))


def _exact_average(model: Any, options: RecipeOptions, timeline: Timeline) -> tuple[float, float]:
    """The bytes of the adapter that `swa_space weights` makes, and of its snapshots."""
    if not (options.swa_space == "weights" and timeline.snapshots and (layers := trained_adapters(model))):
        return 0, 0
    size = 4 * sum(parameter.numel() for layer in layers.values() for parameter in layer.parameters)
    grown, kept = copies_held(model.peft_config[ADAPTER], options.swa_max_rank, timeline.snapshots.count)
    return size * grown, size * kept


def _heads(model: Any) -> set[nn.Module]:
    names = [*head_modules(model), *poolers(model)] if model.is_classifier else []
    heads = [*map(model.get_submodule, names), model.get_output_embeddings()]
    return {layer for head in heads if head is not None for layer in head.modules()}


def _trained_whole(model: Any) -> set[nn.Module]:
    return {layer for one in model.modules() if isinstance(one, ModulesToSaveWrapper) for layer in one.modules()}


def can_quantise(model: Any) -> bool:
    """Not if `modules_to_save` has a layer that would then be quantised."""
    base = unwrapped(model)
    return not any(isinstance(layer, nn.Linear | Conv1D) for layer in _trained_whole(base) - _heads(base))


def _quantised(model: Any, options: TuningOptions) -> dict[nn.Parameter, nn.Module]:
    """The weights that are held in fewer bits, with their modules."""
    kept = _heads(model) | _trained_whole(model) | ({*model.modules()} - {*text_modules(model).values()})
    linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D))
    found: dict[Any, nn.Module] = {layer.weight: layer for layer in linear}
    if not is_stored_quantised(options) and inherits_quantised_experts(options.adapter_name_or_path):
        found |= {getattr(experts, name): experts for experts, name in quantisable_stacks(model)}
    return {weight: module for weight, module in found.items() if module not in kept and not weight.requires_grad}
