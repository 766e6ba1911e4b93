"""Answers from Transformers' `generate`, in batches that are shared among the ranks."""

import copy
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import transformers

from shardtune.console import say, warn
from shardtune.data.questions import Prompted, Question
from shardtune.distributed.backend import Backend
from shardtune.distributed.cluster import Cluster
from shardtune.distributed.out_of_memory import PassTooLarge, is_out_of_memory
from shardtune.errors import UserError
from shardtune.generation.end_tokens import stop_tokens
from shardtune.generation.padding import left_padded, pads_exactly
from shardtune.generation.sampling import WARPERS, SeededSampler
from shardtune.model.capabilities import overridden
from shardtune.model.fast.image_families import IMAGE_FAMILIES
from shardtune.model.fast.image_inputs import StockImages
from shardtune.model.lora.layers import DoraNorms
from shardtune.options.generation import GenerationOptions

Answers = dict[int, list[int]]  # by the question's number: its tokens, with the one that ended it


def room_for_answers(config: Any, prompt_tokens: int, wanted: int, what: object) -> int:
    """`wanted`, or fewer if the model has no positions for so many after a prompt of this length."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0 or prompt_tokens + wanted <= positions:
        return wanted
    text = f"The model has {positions:,} positions, and {what} takes {prompt_tokens:,} tokens"
    if prompt_tokens >= positions:
        raise UserError(f"{text}, which leaves none for an answer. Shorten it.")
    warn(f"{text}, so answers end after {positions - prompt_tokens:,}, and not max_new_tokens.")
    return int(positions - prompt_tokens)


def longest_answer(config: Any, questions: Sequence[Question], wanted: int) -> int:
    longest = max(questions, key=lambda question: len(question.prompt))
    return room_for_answers(config, len(longest.prompt), wanted, f"the prompt of {longest.place}")


class Generator:
    """`model` is Transformers', with its adapters in it, and `images` the template's reader of those.

    Every rank must make each call.
    """

    def __init__(
        self, model: Any, backend: Backend, options: GenerationOptions, seed: int, cluster: Cluster, images: Any
    ) -> None:
        self._images = images
        self._model, self._backend, self._cluster, self._seed = model, backend, cluster, seed
        self._stops, self._config = stop_tokens(model), copy.deepcopy(model.generation_config)
        own = {name: getattr(options, name, None) or getattr(self._config, name) for name in WARPERS}
        self._sampling = own if options.do_sample else None
        vars(self._config).update(dict.fromkeys((*WARPERS, "max_length", "cache_implementation", "stop_strings")))
        vars(self._config).update(do_sample=False, num_beams=1, num_return_sequences=1, use_cache=True)
        vars(self._config).update(
            return_dict_in_generate=False, disable_compile=True, pad_token_id=[*self._stops, 0][0]
        )
        self._norms = DoraNorms(model, cluster.sharding.stage == 3)

    def batch_size(self, wanted: int, questions: Sequence[Question]) -> int:
        """1 for a model that padding would change."""
        is_known = self._model.config.model_type in IMAGE_FAMILIES or not any(one.images for one in questions)
        is_asked = is_known and self._cluster.is_first
        if wanted == 1 or self._cluster.broadcast(is_asked and pads_exactly(self._model), 0):
            return wanted
        say("Each prompt is answered alone, since padding is not proved exact for this model.")
        return 1

    def rounds(
        self, questions: Sequence[Question], size: int, limit: int, known: Collection[int] = ()
    ) -> Iterator[Answers]:
        """What all ranks have generated, a batch each at a time. The batches are the same on any cluster.

        The longest prompts come first, so that a lack of memory shows at once.
        """
        cluster, order = self._cluster, sorted(range(len(questions)), key=lambda number: -len(questions[number].prompt))
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        batches = [batch for batch in batches if not all(number in known for number in batch)]
        for start in range(0, len(batches), cluster.world_size):
            own = batches[start + cluster.rank] if start + cluster.rank < len(batches) else []
            with cluster.ledger.guarded():
                found = self.answers([questions[number] for number in own], own, limit)
                cluster.sum(torch.zeros(1, device=cluster.device)).item()
            yield {number: ids for some in cluster.gather([*zip(own, found, strict=True)]) for number, ids in some}

    def answers(
        self, prompts: Sequence[Prompted], rows: Sequence[int], limit: int, streamer: Any = None
    ) -> list[list[int]]:
        """Of one batch, which may be empty. `rows` are the numbers that decide its samples."""
        self._model.eval()
        try:
            with self._norms.held():
                return self._backend.infer(partial(self._generate, prompts, rows, limit, streamer))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise PassTooLarge(
                f"The device ran out of memory while it answered {len(prompts)} prompts at once. Lower "
                "per_device_eval_batch_size or max_new_tokens."
            ) from None

    def _generate(self, prompts: Sequence[Prompted], rows: Sequence[int], limit: int, streamer: Any) -> list[list[int]]:
        if not prompts:
            return []
        device, config = self._cluster.device, copy.deepcopy(self._config)
        inputs = left_padded([one.prompt for one in prompts], device)
        if any(images := [one.images for one in prompts]):
            inputs |= StockImages(self._images.processor, device).inputs(inputs["input_ids"].cpu().numpy(), images)
        config.max_new_tokens = limit
        samplers = [] if self._sampling is None else [SeededSampler(self._sampling, self._seed, rows)]
        # `generate` fills whatever is unset from the model's own config.
        with overridden([(self._model, "generation_config", config)]):
            output = self._model.generate(
                **inputs,
                logits_processor=transformers.LogitsProcessorList(samplers),
                streamer=streamer,
                synced_gpus=False,  # the backend lets each rank go its own way
            )
        return [self._up_to_its_end(ids) for ids in output[:, inputs["input_ids"].shape[1] :].tolist()]

    def _up_to_its_end(self, ids: list[int]) -> list[int]:
        return ids[: next((end for end, token in enumerate(ids, 1) if token in self._stops), None)]
