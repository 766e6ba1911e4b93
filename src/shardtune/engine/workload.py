"""The counts that the memory plan needs, from a model that has no weights and from the data."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardtune.cluster.memory import Workload
from shardtune.data.examples import Examples
from shardtune.engine.exact_average import copies_held
from shardtune.engine.timeline import Timeline
from shardtune.model.adapter_factors import trained_adapters
from shardtune.model.costs import TokenCosts
from shardtune.model.dtypes import DTYPES
from shardtune.model.head import ACCELERATOR_CHUNK, CHUNK
from shardtune.model.lora_layers import ADAPTER
from shardtune.model.task_head import head_modules, poolers
from shardtune.objectives.tokens import TokenObjective, unwrapped
from shardtune.optim.groups import Group
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.pretrained import reads_both_ways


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
    quantised = {layer.weight: layer for layer in _quantised(base, options)}
    frozen = [parameter for parameter in base.parameters() if not parameter.requires_grad]
    trained = [parameter.numel() for parameter in base.parameters() if parameter.requires_grad]
    bytes_each = [p.numel() * ((options.quantization_bit or 0) / 8 if p in quantised else size) for p in frozen]
    # NF4 has a scale of one byte for 64 weights, and a float for 256 of those. Int8 has a float for each row.
    scales = sum(
        p.numel() / 64 * (1 + 4 / 256) if options.quantization_bit == 4 else 4 * p.shape[isinstance(layer, Conv1D)]
        for p, layer in quantised.items()
    )

    is_lean = objective._bytes_per_token() is not None
    token_bytes = TokenCosts.of(base, is_lean, size, options.gradient_checkpointing).rough_bytes
    # For each word of the vocabulary: a logit, its fp32 copy and their gradients.
    words, pass_bytes = objective.vocabulary * (options.recipe != "classify"), 0.0
    if not objective.is_fast:
        token_bytes += words * (2 * size + 8)
    elif reads_both_ways(base.config):
        token_bytes += words * (2 * size + 8) * getattr(options, "mlm_probability", 0)
    else:
        pass_bytes = (
            words * (ACCELERATOR_CHUNK if options.gpus_per_node else CHUNK) * (4 if size == 4 else 4 + 2 * size)
        )
    # Autocast keeps a half-precision copy of each trained matrix through a pass. ZeRO-3 releases linear layers'.
    copied = (0.0, 0.0)
    if options.finetuning_type == "full" and size < 4:
        released = {layer.weight for layer in base.modules() if isinstance(layer, nn.Linear | nn.Embedding)}
        copied = size * sum(trained), size * (sum(trained) - sum(weight.numel() for weight in released))

    cutoff, rows = options.cutoff_len * (1 + (options.recipe == "dpo")), options.global_batch_size or 1
    lengths = np.minimum(data.train.full_lengths(), cutoff)
    rows = rows if data.stream else min(rows, len(lengths))
    return Workload(
        [[parameter.numel() for parameter in group["params"]] for group in groups],
        sum(parameter.numel() for parameter in frozen),
        sum(bytes_each) + scales,
        scales,
        max([*bytes_each, 4 * max(trained)]),
        options.optim,
        options.averages,
        token_bytes,
        (*(pass_bytes + extra for extra in copied),),
        cutoff if data.stream else int(lengths.max()),
        math.ceil(lengths.mean() * rows) if len(lengths) else cutoff * rows,
        sharding.offloads("optimizer"),
        sharding.offloads("param"),
        sharding.node_size,
        *_exact_average(model, options, timeline),
    )


def _exact_average(model: Any, options: RecipeOptions, timeline: Timeline) -> tuple[float, float]:
    """The bytes of the adapter that `swa_space weights` makes, and of its snapshots."""
    if not (options.swa_space == "weights" and timeline.snapshots and (layers := trained_adapters(model))):
        return 0, 0
    size = 4 * sum(parameter.numel() for layer in layers.values() for parameter in layer.parameters)
    grown, kept = copies_held(model.peft_config[ADAPTER], options.swa_max_rank, timeline.snapshots.count)
    return size * grown, size * kept


def _quantised(model: Any, options: RecipeOptions) -> Iterator[nn.Linear]:
    """The layers that `quantization_bit` would round."""
    names = [*head_modules(model), *poolers(model)] if options.recipe == "classify" else []
    whole = [*map(model.get_submodule, names), model.get_output_embeddings()]
    whole += [module for module in model.modules() if isinstance(module, ModulesToSaveWrapper)]
    kept = {layer for module in whole if module is not None for layer in module.modules()}
    for layer in model.modules() if options.quantization_bit else ():
        if isinstance(layer, nn.Linear | Conv1D) and layer not in kept and not layer.weight.requires_grad:
            yield layer
