"""The counts that the memory plan needs, from a model that has no weights and from the data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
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
from shardtune.distributed.memory import MOST_GATHERED, RESIDENT_TENSOR, RESIDENT_TOTAL, Workload
from shardtune.engine.timeline import Timeline
from shardtune.model.capabilities import capabilities_in_use
from shardtune.model.classifier_head import head_modules, poolers
from shardtune.model.dtypes import DTYPES
from shardtune.model.fast.chunked_loss import ACCELERATOR_CHUNK, CHUNK
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.lora.dropout import table_bytes
from shardtune.model.lora.factors import trained_adapters
from shardtune.model.lora.layers import ADAPTER, dropout_of, is_linear_adapter
from shardtune.model.spec import ModelSpec
from shardtune.objectives.tokens import TokenObjective, unwrapped
from shardtune.optim.groups import Group
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.pretrained import load_config, reads_both_ways
from shardtune.shapes import count_elements


def workload(
    options: RecipeOptions,
    sharding: Sharding,
    data: Examples,
    timeline: Timeline,
    model: Any,
    objective: TokenObjective,
    groups: Sequence[Group],
) -> Workload:
    base, size = unwrapped(model), DTYPES[options.dtype].itemsize
    frozen, scales = _frozen_bytes(base, options)
    trained = [parameter for parameter in base.parameters() if parameter.requires_grad]
    longest, longest_evaluated, step_tokens = _token_counts(options, data)
    logits_per_token, logits_per_pass = _logit_bytes(options, base, objective)
    pass_bytes = logits_per_pass + _summed_experts(base, size)
    pass_bytes += table_bytes(size) * any(map(dropout_of, filter(is_linear_adapter, base.modules())))

    offloaded = TokenCosts.of(base, objective.fused, size, options.activation_offload).checkpoint_bytes
    offloaded *= bool(options.gpus_per_node)

    def token_bytes(length: int, checkpoints: bool) -> float:
        costs = TokenCosts.of(base, objective.fused, size, checkpoints, length)
        return costs.rough_bytes + costs.bytes_per_key * min(length, options.cutoff_len) + logits_per_token

    most_gathered = sharding.setting("max_live_parameters")
    grown, snapshots = _exact_average(model, options, timeline)
    return Workload(
        groups=[[parameter.numel() for parameter in group["params"]] for group in groups],
        frozen=count_elements(frozen),
        frozen_bytes=sum(frozen.values()) + scales,
        unsharded_bytes=scales,
        largest_bytes=max([*frozen.values(), *(4 * parameter.numel() for parameter in trained)]),
        optim=options.optim,
        averages=options.averages,
        token_bytes=token_bytes(longest, options.gradient_checkpointing) - offloaded,
        offloaded_token_bytes=offloaded,
        pass_bytes=(*(pass_bytes + copied for copied in _autocast_copies(base, options)),),
        longest_row=longest,
        step_tokens=step_tokens,
        # It keeps even less than gradient checkpointing does.
        evaluation_bytes=longest_evaluated * (token_bytes(longest_evaluated, True) - offloaded),
        resident_bytes=_resident_bytes(frozen, trained, sharding),
        bucket=sharding.setting("reduce_bucket_size"),
        most_gathered=MOST_GATHERED if most_gathered is None else most_gathered,
        offloads_optimizer=sharding.offloads("optimizer"),
        offloads_weights=sharding.offloads("param"),
        node_size=sharding.node_size,
        grown_bytes=grown,
        snapshot_bytes=snapshots,
    )


def loading_of(options: RecipeOptions, model: Any) -> Loading:
    """Files whose config names no precision are taken to be fp32."""
    parameters = [*unwrapped(model).parameters()]
    with_towers = {p for p in unwrapped(model).state_dict(keep_vars=True).values() if isinstance(p, nn.Parameter)}
    named = getattr(load_config(options), "dtype", None)
    stored = named.itemsize if isinstance(named, torch.dtype) else 4
    loaded = DTYPES[ModelSpec.of(options, None).loading_dtype].itemsize
    return Loading(
        files=stored * count_elements(with_towers),
        whole=sum(parameter.numel() * (4 if parameter.requires_grad else loaded) for parameter in with_towers),
        is_quantised=bool(options.quantization_bit),
        restacked=stored * count_elements(parameter for parameter in parameters if parameter.ndim == 3),
    )


def _frozen_bytes(model: Any, options: RecipeOptions) -> tuple[dict[nn.Parameter, float], float]:
    """Of each frozen tensor, and of all the quantised ones' scales."""
    quantised = {layer.weight: layer for layer in _quantised(model, options)}
    size, bits = DTYPES[options.dtype].itemsize, options.quantization_bit or 0
    each = {p: p.numel() * (bits / 8 if p in quantised else size) for p in model.parameters() if not p.requires_grad}
    # NF4 has a scale of one byte for 64 weights, and a float for 256 of those. Int8 has a float for each row.
    return each, sum(
        p.numel() / 64 * (1 + 4 / 256) if bits == 4 else 4 * p.shape[isinstance(layer, Conv1D)]
        for p, layer in quantised.items()
    )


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


def _exact_average(model: Any, options: RecipeOptions, timeline: Timeline) -> tuple[float, float]:
    """The bytes of the adapter that `swa_space weights` makes, and of its snapshots."""
    if not (options.swa_space == "weights" and timeline.snapshots and (layers := trained_adapters(model))):
        return 0, 0
    size = 4 * sum(parameter.numel() for layer in layers.values() for parameter in layer.parameters)
    grown, kept = copies_held(model.peft_config[ADAPTER], options.swa_max_rank, timeline.snapshots.count)
    return size * grown, size * kept


def _quantised(model: Any, options: RecipeOptions) -> Iterator[nn.Linear]:
    """The layers that `quantization_bit` would round."""
    names = [*head_modules(model), *poolers(model)] if model.is_classifier else []
    whole = [*map(model.get_submodule, names), model.get_output_embeddings()]
    whole += [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]
    kept = {layer for module in whole if module is not None for layer in module.modules()}
    for layer in model.modules() if options.quantization_bit else ():
        if isinstance(layer, nn.Linear | Conv1D) and layer not in kept and not layer.weight.requires_grad:
            yield layer
