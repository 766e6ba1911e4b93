"""The model's own processor: the text that an image becomes, and the tensors that the model gets for it."""

import copy
import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image as Pillow
from xxhash import xxh3_128_hexdigest

from shardtune.console import warn
from shardtune.data.images.files import decode, from_data_url, read_file
from shardtune.data.images.sizes import bounding_settings
from shardtune.data.images.sources import ImageSource
from shardtune.data.records import BadRow
from shardtune.errors import UserError, first_line
from shardtune.packing.images import Image

Arrays = dict[str, NDArray[Any]]
_OFFSETS = "text_replacement_offsets"
_OF_THE_TEXT = ("input_ids", "attention_mask", _OFFSETS)
_CHEAPEST = {"do_rescale": False, "do_normalize": False, "resample": Pillow.Resampling.NEAREST}
_PROBE_SIZE = 96, 64
_REMEMBERED_SIZES = 4096


class Expansion(NamedTuple):
    """What takes the place of the image token. The counts are as in `Image`."""

    text: str
    features: int
    lead: int
    tail: int
    values: int


def _for_images_alone(kind: Any) -> tuple[Any, dict[str, Any]]:
    """A processor's class, and stand-ins for its other parts. That for video would need torchvision."""
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient, {name: {} for name in kind.get_attributes() if name != "image_processor"}


class Processor:
    """It resizes with Pillow even where torchvision is installed, so that every machine gives the same pixels.

    `files` are those of its settings, by name, as a result is to have them. Any thread may call its methods.
    """

    def __init__(
        self, source: Mapping[str, Any], files: Mapping[str, bytes], config: Any, tokenizer: Any, most: int | None
    ) -> None:
        self._name, self.files = config.name_or_path, dict(files)
        self._stock = self._load(source, config, copy.deepcopy(tokenizer))  # it may add tokens of its own
        self.token: str = getattr(self._stock, "image_token", "")
        self.placeholder: int = getattr(config, "image_token_id", -1)
        self._tokenizer, self._added = tokenizer, [*tokenizer.added_tokens_decoder]
        self.placeholder_token: str = tokenizer.decode([max(self.placeholder, 0)])
        if most:
            self._bound(most)
        self._typed_ids = self._probe()
        self._for_counting: dict[str, Any] = {
            name: value for name, value in _CHEAPEST.items() if hasattr(self._stock.image_processor, name)
        }
        self._frame = int(hasattr(config, "vision_start_token_id"))  # Qwen's template puts a token on either side
        self.expansion = lru_cache(_REMEMBERED_SIZES)(self._expansion)

    def _load(self, source: Mapping[str, Any], config: Any, tokenizer: Any) -> Any:
        try:
            named = (json.loads(content).get("processor_class") for content in self.files.values())
            kind = getattr(transformers, next(filter(None, named), "-"), None)
            kind = kind or transformers.PROCESSOR_MAPPING.get(type(config), None)
            kind, parts = _for_images_alone(kind) if kind else (transformers.AutoProcessor, {})
            stock = kind.from_pretrained(**source, **parts | {"tokenizer": tokenizer}, backend="pil")
        except ImportError as error:
            raise UserError(f"The processor of {self._name} needs a package: {' '.join(str(error).split())}") from None
        except (OSError, ValueError, AttributeError) as error:
            raise UserError(f"Cannot load the image processor of {self._name}: {first_line(error)}") from None
        if not hasattr(stock, "image_processor"):
            raise UserError(f"{self._name} has no image processor. Copy the processor's files from the original model.")
        return stock

    def _bound(self, most: int) -> None:
        own = self._stock.image_processor.to_dict()
        if (settings := bounding_settings(own, most)) is None:
            warn(f"The processor of {self._name} has sizes of its own, so image_max_pixels has no effect.")
            return
        self._stock.image_processor = type(self._stock.image_processor).from_dict(own | settings)
        for name, content in self.files.items():
            stored = json.loads(content)
            if (part := stored if name == "preprocessor_config.json" else stored.get("image_processor")) is not None:
                part.update(settings, image_max_pixels=most)
                self.files[name] = json.dumps(stored, indent=2).encode() + b"\n"

    @property
    def digest(self) -> str:
        """Of its settings, however their files are laid out."""
        settings = {name: json.loads(content) for name, content in self.files.items()}
        return xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())

    def makes_the_same_as(self, other: "Processor") -> bool:
        def settings(one: Processor) -> Any:
            own = one._stock.image_processor.to_dict() | {"image_max_pixels": None}
            return one.placeholder, one.expansion(*_PROBE_SIZE), own

        return bool(settings(self) == settings(other))

    def _call(self, *samples: list[Pillow.Image], text: str = "", **others: Any) -> dict[str, Any]:
        settings = {"add_special_tokens": False, "return_tensors": "np", "return_text_replacement_offsets": True}
        settings |= {"padding": True} if samples[1:] else {}
        texts = [self.token * len(pictures) + text for pictures in samples]
        return dict(self._stock(images=[*samples], text=texts, **settings, **others))

    @cached_property
    def takes_several(self) -> bool:
        """Whether an image has the same tokens beside others as alone. In LLaVA-OneVision it has fewer."""
        found = self._call([Pillow.new("RGB", _PROBE_SIZE)] * 2, **self._for_counting)
        return [one["replacement"] for one in found[_OFFSETS][0]] == [self.expansion(*_PROBE_SIZE).text] * 2

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids

    def _probe(self) -> dict[str, NDArray[Any]]:
        """For each input with a value for every token, the tokens that get a 1.

        Rows are tokenised apart from their pixels. So the processor may do nothing to a text but expand its images.
        """
        try:
            short, long = (self._call([Pillow.new("RGB", _PROBE_SIZE)], text=text) for text in (" Q", " Q, and more"))
            if _OFFSETS not in long:
                raise ValueError("it does not tell which text takes an image's place")
            ids, text = long["input_ids"][0], long[_OFFSETS][0][0]["replacement"]
            if ids.tolist() != self._ids(f"{text} Q, and more") or self.placeholder not in ids:
                raise ValueError("it does more to a text than expand the image token")
            names = [name for name in long if name not in _OF_THE_TEXT and not np.array_equal(short[name], long[name])]
            typed = {name: np.unique(ids[long[name][0] != 0]) for name in names}
            if odd := [name for name in names if not np.array_equal(np.isin(ids, typed[name]), long[name][0])]:
                raise ValueError(f"its {odd[0]} does not follow from the tokens")
        except Exception as error:  # a processor's own code may raise anything
            kind = type(self._stock).__name__
            raise UserError(f"Images cannot be trained with {kind}, which {self._name} has: {error}.") from None
        return typed

    def _expansion(self, width: int, height: int) -> Expansion:
        """An image's size decides it. May raise `BadRow`."""
        try:
            found = self._call([Pillow.new("RGB", (width, height))], **self._for_counting)
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(f"is refused by the model's processor: {first_line(error)}") from None
        ids, text = found["input_ids"][0], found[_OFFSETS][0][0]["replacement"]
        if not len(features := np.flatnonzero(ids == self.placeholder)):
            raise BadRow(f"is too small for the model, with {width} x {height} pixels")
        marks = np.flatnonzero(np.isin(ids, [*self._added, self.placeholder]))  # line breaks around them are text
        values = max(np.size(value) for name, value in found.items() if name not in _OF_THE_TEXT)
        lead, tail = (int(count) or self._frame for count in (features[0] - marks[0], marks[-1] - features[-1]))
        return Expansion(text, len(features), lead, tail, int(values))

    def pixels(self, images: Sequence[Image]) -> Arrays:
        """The model's inputs for these, which follow each other in its tokens."""
        pictures = [*map(picture_of, images)]
        found = self._call(*([one] for one in pictures) if pictures[1:] and not self.takes_several else [pictures])
        if np.count_nonzero(found["input_ids"] == self.placeholder) != sum(image.features for image in images):
            raise UserError(f"The processor of {self._name} chooses its tokens by more than an image's size.")
        return {name: value for name, value in found.items() if name not in (*_OF_THE_TEXT, *self._typed_ids)}

    def sample(self, text: str) -> Arrays:
        """All the model's inputs for an image of noise, and this text after it."""
        noise = np.random.RandomState(0).randint(256, size=(*_PROBE_SIZE, 3), dtype=np.uint8)
        found = self._call([Pillow.fromarray(noise)], text=text)
        return {name: value for name, value in found.items() if name != _OFFSETS}

    def token_types(self, ids: NDArray[Any]) -> Arrays:
        """The model's inputs that mark the images among these tokens."""
        return {name: np.isin(ids, typed).astype(np.int64) for name, typed in self._typed_ids.items()}


def picture_of(image: Image) -> Pillow.Image:
    """Only of the very file that the row was tokenised with."""
    try:
        content = from_data_url(image.path) if ImageSource(image.path).is_embedded else read_file(image.path)
        if xxh3_128_hexdigest(content) != image.digest:
            raise BadRow("has changed")
        return decode(content)
    except BadRow as error:
        raise UserError(
            f"Since the run began, the image {image.name} {error}. Resume the run, once it is as it was."
        ) from None
