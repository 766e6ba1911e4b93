"""Next-token prediction on the trained tokens of each row."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from shardtune.console import say
from shardtune.data.prefixes import Prefix, pack, shared_prefixes
from shardtune.data.table import Example
from shardtune.errors import UserError
from shardtune.model.attention import use_row_attention
from shardtune.model.costs import TokenCosts
from shardtune.model.families import finish_logits, longest_shared_row, why_not_fast
from shardtune.model.head import use_chunked_loss
from shardtune.model.lean_blocks import use_lean_blocks
from shardtune.model.row_layout import RowLayout
from shardtune.objectives.interface import Objective

_DROPOUT = re.compile(r"(?!summary|classifier).*(dropout|dropout_prob|pdrop)")
# A GPU's matrix products are slower for an unaligned shape, and for one that it has not seen before.
_TOKEN_MULTIPLE = {"cuda": 128}


class CausalLM(Objective[Example]):
    """The plain path: rows padded on the right, through the model's own forward pass."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._device = device
        self._longest_shared = longest_shared_row(model.config)
        self.vocabulary: int = model.config.get_text_config().vocab_size

    def check(self, rows: Iterable[Example]) -> None:
        for row in rows:
            if (largest := row.ids.max()) >= self.vocabulary:
                raise UserError(f"{row.place}: token id {largest} is beyond the model's {self.vocabulary} embeddings.")

    def length(self, row: Example) -> int:
        return len(row.ids)

    def count(self, rows: Sequence[Example]) -> float:
        self.check(rows)  # a stream's rows are seen here first
        return sum(int(row.trained.sum()) for row in rows)

    def place(self, row: Example) -> str:
        return str(row.place)

    def footprint(self, lengths: Sequence[int]) -> float:
        return float("inf") if max(lengths) > self._longest_shared else self._tokens(lengths)

    def _tokens(self, lengths: Sequence[int]) -> int:
        return len(lengths) * max(lengths)

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Tensor:
        def padded(arrays: list[Any]) -> Tensor:
            return pad_sequence([torch.from_numpy(array) for array in arrays], batch_first=True).to(self._device)

        ids = padded([row.ids for row in rows]).long()  # [rows, longest]
        trained = padded([row.trained for row in rows])[:, 1:]
        present = padded([np.ones(len(row.ids), np.int64) for row in rows])
        logits = model(input_ids=ids, attention_mask=present, use_cache=False).logits
        return functional.cross_entropy(logits[:, :-1][trained].float(), ids[:, 1:][trained], reduction="sum")


class PackedCausalLM(CausalLM):
    """The fast path: rows end to end, shared prefixes once, and the head only where a token is trained."""

    def __init__(self, model: Any, device: torch.device, shares_prefixes: bool) -> None:
        super().__init__(model, device)
        self._shares_prefixes = shares_prefixes
        use_row_attention(model)
        self._decoder, self._head = model.get_decoder(), model.get_output_embeddings()
        is_lean = use_lean_blocks(self._decoder, model.dtype)
        self._costs = TokenCosts.of(model, is_lean)
        use_chunked_loss(self._head)
        self._finish = partial(finish_logits, model.config)

    def _tokens(self, lengths: Sequence[int]) -> int:
        return sum(lengths)

    def _work(self, row: Example, start: int) -> float:
        return self._costs.work(start, len(row.ids), int(np.count_nonzero(row.trained)))

    def _bytes_per_token(self) -> float | None:
        return self._costs.held_bytes

    def _prefixes(self, rows: Sequence[Example]) -> list[Prefix]:
        return shared_prefixes([row.ids for row in rows], self._longest_shared) if self._shares_prefixes else []

    def loss(self, model: nn.Module, rows: Sequence[Example]) -> Tensor:
        def joined(arrays: list[Any]) -> Tensor:
            return torch.from_numpy(np.concatenate(arrays)).to(self._device, torch.long)

        multiple = _TOKEN_MULTIPLE.get(self._device.type, 1)
        packed = pack([row.ids for row in rows], self._prefixes(rows), multiple)
        # A position inside a prefix is read once for each row that trains the token after it.
        read = [places[:-1][row.trained[1:]] for row, places in zip(rows, packed.places, strict=True)]
        before, targets = joined(read), joined([row.ids[1:][row.trained[1:]] for row in rows])
        is_needed = np.zeros(len(packed.ids), bool)
        is_needed[np.concatenate(read)] = True
        is_needed[np.flatnonzero(~is_needed)[: -is_needed.sum() % multiple]] = True
        output = self._decoder(
            input_ids=joined([packed.ids])[None],
            position_ids=joined([packed.positions])[None],
            use_cache=False,
            row_layout=RowLayout(packed.segments, packed.bundles, joined([np.flatnonzero(is_needed)])),
        )
        hidden = output.last_hidden_state.squeeze(0).index_select(0, before)
        loss: Tensor = self._head(hidden, targets=targets, transform=self._finish)
        return loss


def causal_lm(model: Any, device: torch.device, fast_path: bool = True) -> CausalLM:
    """The objective for this model, on the fast path wherever that is exact."""
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    if getattr(base.config, "is_decoder", None) is False and type(base.config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise UserError(f"{type(base).__name__} is an encoder: it would see the very tokens that it is to predict.")
    if getattr(base.config, "output_router_logits", False):
        say("The router's load-balancing loss is left out: it would depend on how rows are packed.")
    settings = base.config.get_text_config().to_dict()
    if drops := [name for name, value in settings.items() if _DROPOUT.fullmatch(name) and value]:
        say(f"The model has dropout ({', '.join(drops)}), whose masks depend on the ranks and the packing.")
    if fast_path and (reason := why_not_fast(base)):
        say(f"This model takes the plain, padded path: {reason}.")
        fast_path = False
    # Rows would share the noise inside their prefix, where each should draw its own.
    is_noisy = (
        drops or settings.get("router_jitter_noise") or any(isinstance(m, nn.Dropout) and m.p for m in base.modules())
    )
    return PackedCausalLM(base, device, shares_prefixes=not is_noisy) if fast_path else CausalLM(base, device)
