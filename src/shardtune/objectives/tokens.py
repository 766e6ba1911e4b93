"""What the recipes' objectives share: rows of tokens, their padded form, and the choice of the fast path."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardtune.console import say, warn
from shardtune.data.table import Example
from shardtune.errors import UserError, some_of
from shardtune.model.capabilities import add_capability, capabilities_in_use
from shardtune.model.fast.costs import TokenCosts
from shardtune.model.fast.decoder import SEQUENCE_PARALLEL, Decoder
from shardtune.model.fast.fused_blocks import Fused
from shardtune.model.fast.image_inputs import StockImages
from shardtune.model.fast.proof import Verdict, prove
from shardtune.model.fast.recurrence import recurrent_layers
from shardtune.model.fast.token_split import SequenceGroup
from shardtune.model.fast.tower_costs import TowerCosts
from shardtune.model.fast.trials import UNPADDED
from shardtune.model.noise import own_noise
from shardtune.model.vision import vision_of
from shardtune.objectives.interface import Objective
from shardtune.packing.images import between_images
from shardtune.packing.prefixes import Prefix, shared_prefixes
from shardtune.pretrained import longest_shared_row, reads_both_ways

# Unpadded layers still pad for attention, so a micro-batch's padded size is bounded too, at this many budgets.
_MOST_PADDING = 4


class TokenObjective(Objective[Example]):
    """The base of a recipe's objective. It counts trained tokens, and pads its rows unless it `is_fast`."""

    _decoder: Decoder | None = None
    _shares_prefixes = False

    def __init__(self, model: Any, device: torch.device, is_fast: bool = False) -> None:
        self._device, self.is_fast, self._runs_same_modules = device, is_fast, is_fast
        self._longest_shared, self.fused = longest_shared_row(model.config), Fused()
        self._base, self._vision = model, vision_of(unwrapped(model))
        self.prefetches = self.may_train_nothing = self._vision is not None
        self.vocabulary: int = getattr(model.config.get_text_config(), "vocab_size", 0)
        if not self.vocabulary:
            raise UserError(f"{type(model).__name__} has no vocabulary of tokens, which the recipes need.")

    def check(self, rows: Iterable[Example]) -> None:
        for row in rows:
            if self._vision or row.images:
                self._check_images(row)
            ids = row.ids[row.ids != row.images[0].placeholder] if row.images else row.ids  # which needs no embedding
            if (largest := ids.max()) >= self.vocabulary:
                raise UserError(f"{row.place}: token id {largest} is beyond the model's {self.vocabulary} embeddings.")

    def _check_images(self, row: Example) -> None:
        if not self._vision:
            raise UserError(
                f"{row.place} has an image, and the model was set up for text. A stream needs a row with an image "
                "among the first 256 of one of its sets, and a script of the first release takes none."
            )
        found = np.count_nonzero(row.ids == self._vision.processor.placeholder)
        if found != sum(image.features for image in row.images) and not row.branches:
            raise UserError(
                f"{row.place} has {found:,} of the token {self._vision.processor.placeholder_token}, and no images for "
                "them. Its text must not hold that token, and an `Example` that is made of it needs its `images`."
            )

    def count(self, rows: Sequence[Example]) -> float:
        self.check(rows)  # a stream's rows are seen here first
        return sum(int(row.trained.sum()) for row in rows)

    def runs_same_modules(self) -> bool:
        """A subclass with a loss of its own may run more passes for some rows, so it must say this itself."""
        return self._runs_same_modules and type(self).loss.__module__.startswith("shardtune.")

    def why_unsplittable(self) -> str | None:
        """What keeps this model's rows from sequence parallelism, if anything."""
        if why := _cannot_split(model := unwrapped(self._base)):
            return why
        if not (self._decoder and self._decoder.packs):
            return "its rows are not packed on the fast path"
        if self._vision and not self._vision.is_set_aside:
            return "its vision tower is trained, or is a teacher's or a reference's"
        if not self._runs_same_modules:  # the ranks' collectives would come in different orders
            return "its tokens choose which of its modules run"
        verdict = prove(model, self._is_classifier, also=[SEQUENCE_PARALLEL])
        return verdict.refused.get(SEQUENCE_PARALLEL)

    def split_tokens(self, group: SequenceGroup) -> None:
        refuse_to_split(unwrapped(self._base), self.why_unsplittable())
        assert self._decoder
        self._decoder.group = group
        add_capability(self._base, SEQUENCE_PARALLEL)

    def shared_prefixes(self, rows: Sequence[Example]) -> list[Prefix]:
        """For planning, a preference pair stands in the tree where its chosen conversation does."""
        sequences: list[Any] = [(row.keys if self._vision else row.ids)[: row.split or None] for row in rows]
        return shared_prefixes(sequences, self._longest_shared) if self._shares_prefixes else []

    def length(self, row: Example) -> int:
        return len(row.ids)

    def prefetch(self, batches: Sequence[Sequence[Example]]) -> None:
        images = self._decoder.images if self._decoder else self._stock_images
        if images:
            images.expect([[image for row in batch for image in row.images] for batch in batches])

    @cached_property
    def _stock_images(self) -> StockImages | None:
        if not self._vision:
            return None
        self._vision.place(self._device)
        return StockImages(self._vision.processor, self._device)

    @cached_property
    def _tower_costs(self) -> tuple[TowerCosts, float]:
        """With the elements that a token of text holds."""
        assert self._vision
        model = unwrapped(self._base)
        return TowerCosts.of(model, self._vision), TokenCosts.of(model, self.fused, 4).rough_bytes / 4

    def _tower_work(self, row: Example, shared: int) -> float:
        """For the images after the row's first `shared` tokens."""
        if not row.images:
            return 0
        done = {*between_images(row.ids, row.images, shared)[1]}
        return sum(map(self._tower_costs[0].work, {*row.images} - done))

    def extra_tokens(self, row: Example, within: int | None = None) -> int:
        if not (row.images and self.is_fast):
            return 0
        (costs, per_token), images = self._tower_costs, between_images(row.ids, row.images, within or len(row.ids))[1]
        return math.ceil(sum(map(costs.patches, {*images})) * costs.held_per_patch / per_token)

    def place(self, row: Example) -> str:
        return str(row.place)

    def footprint(self, lengths: Sequence[int]) -> float:
        if max(lengths) > self._longest_shared:
            return float("inf")
        return self._unpadded_size(lengths) if self.is_fast else len(lengths) * max(lengths)

    def _unpadded_size(self, lengths: Sequence[int]) -> float:
        return max(sum(lengths), len(lengths) * max(lengths) / _MOST_PADDING)

    def _padded(self, arrays: Sequence[NDArray[Any]], value: int = 0) -> Tensor:
        """[rows, longest]"""
        tensors = [torch.from_numpy(array) for array in arrays]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self._device)

    def padded_inputs(self, rows: Sequence[Example], padding: int | None = None) -> dict[str, Any]:
        """For the model's own forward pass, padded on the right."""
        refuse_branches(rows)
        inputs = {
            "input_ids": self._padded([row.ids for row in rows], padding or 0).long(),
            "attention_mask": self._padded([np.ones(len(row.ids), np.int64) for row in rows]),
        }
        if any(row.types is not None for row in rows):
            types = [np.zeros(len(row.ids), np.uint8) if row.types is None else row.types for row in rows]
            inputs["token_type_ids"] = self._padded(types).long()
        if self._stock_images:
            inputs |= self._stock_images.inputs(inputs["input_ids"].cpu().numpy(), [row.images for row in rows])
        return inputs

    def _prove(self, model: Any, is_wanted: bool, is_classifier: bool = False) -> Verdict:
        """Find the capabilities that are exact for this model. `is_fast` then tells whether its rows go unpadded."""
        verdict, self._is_classifier = prove(model, is_classifier, is_wanted), is_classifier
        self.is_fast = bool({*UNPADDED} & {*verdict.proved})
        self._runs_same_modules = verdict.runs_same_modules and "layerdrop" not in own_noise(model)
        self._runs_same_modules &= not self._vision or self._vision.is_set_aside
        self._longest_shared = self._longest_shared if verdict.may_pad else 0
        adapted = {name for name, module in model.named_modules() if isinstance(module, BaseTunerLayer)}
        if idle := [name for name in verdict.uncalled if name in adapted]:
            warn(
                f"The model never calls {some_of(idle, 3)} on text, so their adapters learn nothing. "
                "Leave them out of target_modules and target_parameters."
            )
        return verdict


def _cannot_split(model: Any) -> str | None:
    """As far as its classes tell."""
    if recurrent := recurrent_layers(model):
        return f"its {type(recurrent[0]).__name__} layers are recurrent"
    return "it is an encoder" if reads_both_ways(model.config) else None


def refuse_to_split(model: Any, why: str | None = None) -> None:
    """If there is a reason against sequence parallelism. The model needs no weights."""
    if why := why or _cannot_split(model):
        raise UserError(
            f"sequence_parallel_size cannot be honoured for {type(model).__name__}, since {why}. "
            "For long rows, use gradient_checkpointing and activation_offload."
        )


def refuse_branches(rows: Iterable[Example]) -> None:
    """The trainer gives none, but a script may take rows from the data itself."""
    if row := next((row for row in rows if row.branches), None):
        raise UserError(f"{row.place} holds several turns' sequences, under train_per_turn. Use its sequences().")


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def announce(model: Any, verdict: Verdict) -> None:
    """One line: the capabilities that are in use, and why the others are not."""
    names_by_reason = defaultdict(list)
    for name, reason in verdict.refused.items():
        names_by_reason[reason].append(name)
    on = f"Fast path: {', '.join(capabilities_in_use(model)) or 'none of it'}."
    off = [f"Off for this model: {', '.join(names)}, since {reason}." for reason, names in names_by_reason.items()]
    alone = ["Each row has a forward pass to itself, since padding is not proved exact."] * (not verdict.may_pad)
    if verdict.proved or verdict.refused or alone:
        say(" ".join([on, *off, *alone]))
