"""What the proof computes for each kind of model: with the stock code, and with a set of capabilities."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from shardtune.model.fast.decoder import CAPABILITIES, Decoder
from shardtune.model.fast.miniature import ORDINARY_TOKENS
from shardtune.model.fast.unpadded import Padding, use_unpadded_layers
from shardtune.packing.prefixes import Ids, Prefix
from shardtune.pretrained import longest_shared_row, reads_both_ways

# The first three rows are a tree. Its prefixes are longer than the miniature's windows, and the last row is longer than
# a recurrent chunk. The short rows make many boundaries, at which a faint leak between rows adds up.
_LENGTHS, _PREFIXES = (41, 33, 24, 2, 3, 2, 3, 2, 3, 70), (Prefix(19, (0, 1, 2)), Prefix(29, (0, 1)))
UNPADDED, PADDING = ("packing", "unpadded_layers"), "padding"  # the ways for rows to share a forward pass
_CPU = torch.device("cpu")
Result = tuple[Tensor, Tensor]  # the sum of the outputs' squares, and the outputs


class Trial(NamedTuple):
    capabilities: list[str]
    alone: Callable[[Any, Tensor], Tensor]  # the stock outputs for one row [1, tokens]
    together: Callable[[Any, Sequence[str], list[Ids], list[Prefix]], Result]

    def stock(self, model: Any) -> Result:
        return _result(torch.cat([self.alone(model, torch.from_numpy(row).long()[None]) for row in _rows(model)]))

    def ours(self, model: Any, names: Sequence[str]) -> Result:
        totals, outputs = zip(*(self.together(model, names, *batch) for batch in _batches(model, names)), strict=True)
        return torch.stack(totals).sum(), torch.cat(outputs)


def trial_for(config: Any, is_classifier: bool) -> Trial:
    if reads_both_ways(config):
        alone = _class_logits if is_classifier else _masked_logits
        return Trial(["unpadded_layers"], alone, partial(_encoder, is_classifier))
    if is_classifier:
        return Trial([name for name in CAPABILITIES if name != "chunked_loss"], _class_logits, _decoder_classes)
    return Trial([*CAPABILITIES], _losses, _decoder_losses)


def _rows(model: Any) -> list[Ids]:
    config, random = model.config.get_text_config(), np.random.RandomState(0)
    end, most = min(ORDINARY_TOKENS.stop, config.vocab_size), getattr(config, "max_position_embeddings", None) or 0
    rows = [random.randint(min(ORDINARY_TOKENS.start, end // 2), end, length).astype(np.int32) for length in _LENGTHS]
    for prefix in _PREFIXES:
        rows[prefix.rows[-1]][: prefix.length] = rows[0][: prefix.length]
    return [row[: most - 2] if most > 2 else row for row in rows]  # RoBERTa cannot use two of its positions


def _batches(model: Any, names: Sequence[str]) -> Iterator[tuple[list[Ids], list[Prefix]]]:
    """As a step is planned: a row that changes the rotary frequencies of its whole pass has a pass to itself."""
    rows, prefixes = _rows(model), _PREFIXES * ("shared_prefixes" in names)
    most = longest_shared_row(model.config) if {*UNPADDED, PADDING} & {*names} else 0
    together = next((number for number, row in enumerate(rows) if len(row) > most), len(rows))
    if together:
        yield rows[:together], [prefix for prefix in prefixes if prefix.length < len(rows[0])]
    yield from (([row], []) for row in rows[together:])


def _result(outputs: Tensor) -> Result:
    return outputs.square().sum(), outputs


def _read(length: int) -> NDArray[np.int64]:
    """Every other position, since some capabilities skip those that are not read."""
    return np.arange(length % 2, length - 1, 2)


def _losses(model: Any, ids: Tensor) -> Tensor:
    read, logits = _read(ids.shape[1]), model(input_ids=ids, use_cache=False).logits
    return functional.cross_entropy(logits[0, read].float(), ids[0, read + 1], reduction="none")


def _decoder_losses(model: Any, names: Sequence[str], rows: list[Ids], prefixes: list[Prefix]) -> Result:
    found: list[Result] = []

    def reduce(losses: Tensor) -> Tensor:
        found.append(_result(losses))
        return found[-1][0]

    return Decoder(model, _CPU, names).loss(rows, prefixes, [_read(len(row)) for row in rows], reduce), found[-1][1]


def _class_logits(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids).logits


def _decoder_classes(model: Any, names: Sequence[str], rows: list[Ids], prefixes: list[Prefix]) -> Result:
    if "packing" in names:
        return _result(Decoder(model, _CPU, names).class_logits(rows, prefixes))
    return _result(model(**_padded(model, rows)).logits)


def _masked_logits(model: Any, ids: Tensor) -> Any:
    return model(input_ids=ids).logits[0, _read(ids.shape[1])]


def _encoder(is_classifier: bool, model: Any, names: Sequence[str], rows: list[Ids], _: list[Prefix]) -> Result:
    inputs, lengths = _padded(model, rows), [*map(len, rows)]
    read = [np.zeros(1, np.int64) if is_classifier else _read(length) for length in lengths]
    if "unpadded_layers" in names:
        use_unpadded_layers(model)
        starts = np.cumsum([0, *lengths[:-1]])
        padding = Padding.of(lengths, np.concatenate([*map(np.add, starts, read)]), _CPU)
        return _result(model(**inputs, padding=padding).logits.flatten(0, -2))
    logits = model(**inputs).logits
    return _result(logits if is_classifier else torch.cat([row[own] for row, own in zip(logits, read, strict=True)]))


def _padded(model: Any, rows: list[Ids]) -> dict[str, Tensor]:
    ids, padding = [torch.from_numpy(row).long() for row in rows], model.config.get_text_config().pad_token_id
    present = pad_sequence([*map(torch.ones_like, ids)], batch_first=True)
    return {"input_ids": pad_sequence(ids, batch_first=True, padding_value=padding or 0), "attention_mask": present}
