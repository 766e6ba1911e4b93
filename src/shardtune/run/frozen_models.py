"""The frozen models beside the one that a run trains, such as a teacher or a separate reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardtune.data.images.reader import ImageReader
from shardtune.data.loading import Examples
from shardtune.distributed.cluster import Cluster
from shardtune.distributed.wrapping import partitioning, wrap_for_inference
from shardtune.engine.budget import choose_budget
from shardtune.engine.passes import Passes
from shardtune.errors import UserError, some_of
from shardtune.model.base_model import load_model, partitioned_on_arrival
from shardtune.model.spec import ModelSpec
from shardtune.model.tuned import make_trainable
from shardtune.model.vision import Vision
from shardtune.objectives.interface import Objective
from shardtune.options.recipes import RecipeOptions
from shardtune.options.sharding import Sharding
from shardtune.pretrained import load_config, reads_both_ways, takes_images
from shardtune.saved_result import spec_of_result, trained_tokenizer


def frozen_specs(options: RecipeOptions, processor: Any = None) -> dict[str, ModelSpec]:
    """By the option that names each."""
    of_the_run = {"dtype": options.dtype, "dry_run": options.dry_run, "processor": processor}
    return {name: spec_of_result(one).model_copy(update=of_the_run) for name, one in options.frozen_models().items()}


def check_frozen_models(options: RecipeOptions, sharding: Sharding, tokenizer: Any) -> None:
    """Each gets the very tokens of the model that is trained. It reads no weights."""
    for name, spec in frozen_specs(options).items():
        what, config = f"{name} {getattr(options, name)}", load_config(spec)
        if sharding.uses_nvme:
            raise UserError(f"The DeepSpeed file offloads to nvme, which cannot hold {what} too. Use cpu.")
        if spec.is_classifier or reads_both_ways(config):
            raise UserError(f"{what} is a classifier or an encoder, and should predict the next token.")
        other = trained_tokenizer(spec.adapter_name_or_path or spec.model_name_or_path, spec).get_vocab()
        if differing := sorted(tokenizer.get_vocab().items() ^ other.items(), key=lambda pair: pair[::-1]):
            tokens = [*dict.fromkeys(repr(token) for token, _ in differing)]
            adds = options.add_tokens or options.add_special_tokens
            advice = "Add no tokens that it lacks" if adds else "Choose two models with one tokenizer"
            raise UserError(
                f"{what} has another vocabulary than {options.model_name_or_path}: {len(tokens):,} tokens have other "
                f"ids or are only in one, such as {some_of(tokens[:3])}. {advice}."
            )
        if 0 < (positions := getattr(config.get_text_config(), "max_position_embeddings", 0) or 0) < options.cutoff_len:
            raise UserError(f"{what} has only {positions:,} positions. Give --cutoff_len {positions}.")


def check_processors(options: RecipeOptions, data: Examples) -> None:
    """Each also gets its very pixels."""
    for name, spec in frozen_specs(options).items() if data.processor else ():
        config = load_config(spec)
        other = takes_images(config) and ImageReader(config, data.row_format.tokenizer, spec, options).processor
        if not (other and other.makes_the_same_as(data.processor)):
            raise UserError(
                f"{name} {getattr(options, name)} does not take images as {options.model_name_or_path} does. Choose "
                "two models with one processor."
            )


def load_frozen(spec: ModelSpec, cluster: Cluster) -> Any:
    """With its adapter, if it has one. Under ZeRO-3 it is partitioned as it loads. Every rank must call this."""
    with partitioning(cluster, spec.loading_dtype, partitioned_on_arrival(spec)):
        model = load_model(spec, cluster.device)
        if spec.adapter_name_or_path:
            model = make_trainable(model, spec).model
        elif spec.processor:
            Vision(model, spec.processor)
    return model.requires_grad_(False).eval()


@contextmanager
def passes_of(model: Any, objective: Objective[Any], budget: int | None, cluster: Cluster) -> Iterator[Passes[Any]]:
    """For measuring rows under a frozen model, whose memory is given back afterwards. Every rank must enter."""
    if cluster.neighbours:
        objective.split_tokens(cluster.neighbours)
    backend = wrap_for_inference(model, cluster, objective)
    yield Passes(model, objective, backend, choose_budget(budget, model, objective, cluster), cluster)
    backend.release()
    if cluster.device.type != "cpu":
        torch.accelerator.empty_cache()
