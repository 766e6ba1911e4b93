"""An adapter's dropout, the same on any cluster: a token's mask follows from the step, the layer and its history.

A token's key is a hash of all the tokens that it can see. The key and the layer's name choose where the mask starts in
a long table of random bits, which is new in every step. Drawing a mask is then one gather, with the same result on
every device, and cheap enough to repeat in the backward pass.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, update_wrapper
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora.layer import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardtune.console import warn
from shardtune.model.capabilities import Overrides, overridden
from shardtune.model.hf_compat import Override
from shardtune.model.transfers import to_device
from shardtune.packing.images import Image
from shardtune.pretrained import reads_both_ways

_START_BITS = 22  # so many bits choose a mask's start
_STARTS, _WIDEST = 2**_START_BITS, 2**18
DRAWS_NOISE = "shardtune_draws_noise"  # on a module that calls `token_noise`
Keys = NDArray[np.uint64]


def _mixed(values: Any) -> Keys:
    """SplitMix64's output function (Steele et al., 2014)."""
    mixed: Keys = np.array(values, np.uint64, ndmin=1) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def history_keys(ids: NDArray[Any]) -> Keys:
    """Of each token with those before it, along the last axis."""
    return _mixed((np.arange(ids.shape[-1]) << 32) + ids).cumsum(-1)


@cache
def _words(device: torch.device) -> Tensor:
    """From a hash function, whose output no version of a library can change."""
    stream = hashlib.shake_128(b"dropout").digest(2 * (2 * _STARTS + _WIDEST))
    return torch.from_numpy(np.frombuffer(stream, "<i2").copy()).to(device)


def table_bytes(itemsize: int) -> int:
    """On the device, at the most: the random words, their mixture for a step, and that as a table of masks."""
    return 2 * (2 * _STARTS + _WIDEST) + (2 + itemsize) * (_STARTS + _WIDEST)


class _Step:
    """The draws of one optimizer step. Outside a trainer's step, masks come from torch's generator."""

    def __init__(self, seed: int, factors: Callable[[tuple[nn.Module, ...], torch.device], Tensor] | None) -> None:
        self.seed, self.factors = seed, factors
        self.passes = Counter[bytes]()  # in this micro-batch, by their keys
        self.used: dict[Any, Tensor | None] = {}  # in this micro-batch: the keys of each call of `_keys_for`
        self._made: dict[Any, Tensor] = {}

    def begin_micro_batch(self) -> None:
        self.passes.clear()
        self.used.clear()

    def table(self, rate: float, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Ones, and at this rate zeros. The exclusive or of random words with a shifted copy is random again."""
        if (key := (rate, dtype, device)) not in self._made:
            words, shift = _words(device), 1 + self.seed % (_STARTS - 1)
            uniform = words[: _STARTS + _WIDEST] ^ words[shift : shift + _STARTS + _WIDEST]
            self._made[key] = uniform.ge_(min(round(rate * 2**16), 2**16 - 1) - 2**15).to(dtype)
        return self._made[key]


class _Current:
    step: _Step | None = None
    keys: Sequence[Tensor] = ()  # of the tokens that a layer may get in this pass. Their number tells which it has.
    row_lengths: Callable[[], Tensor] | None = None  # for each of the first keys
    images: int | None = None  # a key for those that the vision tower is given


_current, _UNSEEDED = _Current(), _Step(0, None)


def is_keyed() -> bool:
    return _current.step is not None


def pass_keys(histories: Keys, device: torch.device) -> Tensor:
    """The keys of one forward pass. A loss that repeats a pass, to compare two draws, gets new ones."""
    step = _current.step or _UNSEEDED
    step.passes[digest := hashlib.sha256(histories.tobytes()).digest()] += 1
    salt = _mixed(_mixed(step.seed) + np.uint64(step.passes[digest]))
    return to_device(_mixed(histories.ravel() ^ salt).view(np.int64), device)


def with_keys(*keys: Tensor | None) -> list[Override]:
    """For the pass that has these tokens, and for gradient checkpointing when it repeats a part of it."""
    return [(_current, "keys", [own for own in keys if own is not None])]


def with_images(images: Sequence[Image]) -> list[Override]:
    """For a pass of the vision tower. Its layers' masks follow from the images, and each patch's place in them."""
    return [(_current, "images", int(history_keys(np.array([image.key for image in images]))[-1]))] if images else []


def with_lengths(lengths: NDArray[Any], device: torch.device) -> list[Override]:
    """For the same pass: the length of each token's row."""
    return [(_current, "row_lengths", lambda: to_device(lengths.ravel().astype(np.float32), device))]


def token_noise(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """In a step, for the pass's tokens [..., width]: noise within 1 [tokens, width], and their rows' lengths."""
    if not (_current.keys and _current.row_lengths and len(keys := _current.keys[0]) == x[..., 0].numel()):
        return None
    windows = _words(x.device).unfold(0, x.shape[-1], 1)
    # The exclusive or of two windows, so that tokens whose windows overlap do not get shifted copies.
    first, second = (windows.index_select(0, (keys >> bits) % _STARTS) for bits in (0, _START_BITS))
    return (first.bitwise_xor_(second).float() + 0.5) / 2**15, _current.row_lengths()


def narrowed(index: Tensor | slice, of: int | None = None) -> AbstractContextManager[None]:
    """For layers that get only these of the pass's tokens, or of so many."""
    whole = [keys for keys in _current.keys if of in (None, len(keys))]
    return overridden(with_keys(*(keys[index] for keys in whole[:1])))


def _keys_for(modules: tuple[Any, ...], tokens: int, device: torch.device) -> Tensor | None:
    """Any checkpointing rewinds torch's generator, so a draw from it tells which call is being repeated."""
    if not (step := _current.step):
        return None
    found = next((keys for keys in _current.keys if len(keys) == tokens), None)
    if found is None and _current.images is not None:
        places = np.arange(tokens, dtype=np.uint64) + _mixed(step.seed)
        found = to_device(_mixed(_mixed(places) ^ np.uint64(_current.images)).view(np.int64), device)
    found = step.used.setdefault((modules, tokens, *torch.randint(2**62, [1], device="cpu").tolist()), found)
    if found is None:
        _warn_once()
    return found


@cache
def _warn_once() -> None:
    warn("Some adapters get inputs that are not the tokens of input_ids. Their dropout depends on the cluster.")


class Masks:
    """Of dropout modules with one rate and input. Calling it gives ones and zeros [modules, tokens, width]."""

    def __init__(self, modules: tuple[Any, ...], x: Tensor, width: int) -> None:
        """`x` has the input's tokens, dtype and device."""
        tokens, self._shape = x.numel() // x.shape[-1], (len(modules), -1, width)
        step, keys = _current.step or _UNSEEDED, _keys_for(modules, tokens, x.device)
        self._windows = step.table(modules[0].p, x.dtype, x.device).unfold(0, width, 1)
        if keys is None or not step.factors:
            self._starts = torch.randint(_STARTS, [len(modules) * tokens], device=x.device)
        else:  # the top bits of the product with an odd number are a universal hash
            products = step.factors(modules, x.device) * keys
            self._starts = products.bitwise_right_shift_(64 - _START_BITS).add_(_STARTS // 2).flatten()

    def __call__(self) -> Tensor:
        return self._windows.index_select(0, self._starts).view(self._shape)


def _drop(module: nn.Dropout, x: Tensor) -> Tensor:
    if not (module.training and x.numel()):
        return x
    return x * Masks((module,), x, x.shape[-1])().view(x.shape) / (1 - module.p)


class KeyedDropout:
    """For all LoRA layers of a model that have dropout."""

    def __init__(self, model: nn.Module) -> None:
        holders = [layer.lora_dropout for layer in model.modules() if isinstance(layer, LoraLayer)]
        modules = {module for holder in holders for module in holder.values() if 0 < getattr(module, "p", 0) < 1}
        names = {module: zlib.crc32(name.encode()) for name, module in model.named_modules() if module in modules}
        self._factors = cache(
            lambda some, device: to_device(_mixed([[names[one]] for one in some]).view(np.int64) | 1, device)
        )
        self._overrides: list[Override] = [(module, "forward", partial(_drop, module)) for module in names]
        self._models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        self._checkpoints = Overrides(model, [])
        self._is_needed = bool(names) or any(DRAWS_NOISE in vars(module) for module in model.modules())

    @contextmanager
    def in_step(self, seed: int) -> Iterator[Callable[[], None]]:
        """Gives a function to call before each micro-batch."""
        step = _Step(seed, self._factors)
        reading = [  # `generate` reads the signature
            (model, "forward", update_wrapper(partial(self._with_padded_rows, model, model.forward), model.forward))
            for model in self._models
        ]
        with overridden([(_current, "step", step), *self._overrides, *reading] if self._is_needed else []):
            yield step.begin_micro_batch

    def _with_padded_rows(self, model: Any, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        """A Transformers model's forward pass, for a caller that has not set the keys."""
        ids, mask = keywords.get("input_ids", next(iter(arguments), None)), keywords.get("attention_mask")
        if _current.keys or not (isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point()):
            return forward(*arguments, **keywords)
        histories = history_keys(ids.cpu().numpy())
        present = mask if isinstance(mask, Tensor) and mask.ndim == 2 else torch.ones_like(ids)
        lengths = np.repeat(present.sum(1).clamp_min(1).cpu().numpy(), ids.shape[1])
        if reads_both_ways(model.config):
            last = present.long().cumsum(1).argmax(1, keepdim=True).cpu().numpy()
            histories += _mixed(np.take_along_axis(histories, last, 1))
        keys = [pass_keys(histories, ids.device)]
        if padding := keywords.get("padding"):  # an encoder on the fast path
            keys += [keys[0][padding.places], keys[0][padding.places[padding.read]]]
        of_a_pooler = keys[0][:: ids.shape[1]]  # it reads the first tokens
        with self._checkpoints.applied(with_keys(*keys, of_a_pooler) + with_lengths(lengths, ids.device)):
            return forward(*arguments, **keywords)
