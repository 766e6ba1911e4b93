"""The proof's rows with images. The miniature has no tower: an image's features are rows of its own embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardtune.model.capabilities import overridden
from shardtune.model.fast.decoder import Decoder
from shardtune.model.fast.image_families import IMAGE_FAMILIES
from shardtune.model.fast.image_features import GRID
from shardtune.model.fast.image_inputs import EncodedImages, StockImages, encoded_images
from shardtune.model.fast.miniature import ORDINARY_TOKENS
from shardtune.model.fast.trials import Result
from shardtune.model.vision import Vision
from shardtune.packing.images import Image, Images
from shardtune.packing.prefixes import Ids, Prefix

# A number is so many tokens of text, and a pair the rows and columns of an image. The first three rows are a tree, in
# which one image is shared and one is repeated. The large image is longer than the miniature's windows.
_LARGE, _WIDE, _TALL = (4, 5), (2, 3), (3, 1)
_ROWS = ((3, _LARGE, 9, _WIDE, 7), (3, _LARGE, 4, _TALL, 21), (2, _WIDE, 6), (11,), (19, _TALL, 2, _TALL, 5))
_PREFIXES = (Prefix(2, (0, 1, 2)), Prefix(27, (0, 1)))
_CPU = torch.device("cpu")


class _StandIn:
    """For the processor. Its pixels are the numbers of those rows."""

    def __init__(self, model: Any) -> None:
        self._config, self.placeholder = model.config, model.config.image_token_id
        self._family = IMAGE_FAMILIES[model.config.model_type]
        names = type(model.base_model).forward.__annotations__
        self._types = [name for name in ("mm_token_type_ids", "token_type_ids") if name in names]
        self._words = [
            word
            for word in ORDINARY_TOKENS[: model.config.get_text_config().vocab_size // 2]
            if word != self.placeholder
        ]

    def rows(self) -> tuple[list[Ids], list[Images]]:
        rows, images, text = [], [], np.random.RandomState(0).choice(self._words, (len(_ROWS), 64)).astype(np.int32)
        for prefix in _PREFIXES:
            text[[*prefix.rows], : prefix.length] = text[0, : prefix.length]
        for words, pieces in zip(text, _ROWS, strict=True):
            is_image = np.concatenate([np.full(np.prod(piece), isinstance(piece, tuple)) for piece in pieces])
            rows.append(np.where(is_image, self.placeholder, words[: len(is_image)]).astype(np.int32))
            images.append((*(self._image(*piece) for piece in pieces if isinstance(piece, tuple)),))
        return rows, images

    def _image(self, height: int, width: int) -> Image:
        return Image("", "", f"{height}{width}" * 8, width, height, self.placeholder, height * width, 0, 0, 1)

    def pixels(self, images: Images) -> dict[str, NDArray[Any]]:
        drawn = [np.random.RandomState(image.features).choice(self._words, image.features) for image in images]
        if not self._family.has_grid_positions:
            return {"pixel_values": np.concatenate(drawn)}
        merged = self._config.vision_config.spatial_merge_size
        grids = [[1, image.height * merged, image.width * merged] for image in images]
        return {"pixel_values": np.concatenate(drawn), GRID: np.array(grids)}

    def token_types(self, ids: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return dict.fromkeys(self._types, (ids == self.placeholder).astype(np.int64))

    def features(self, table: Tensor, pixel_values: Tensor, *_: Any, **__: Any) -> EncodedImages:
        depth = 1 + len(getattr(self._config.vision_config, "deepstack_visual_indexes", None) or ())
        return encoded_images([table[pixel_values].roll(n, 1) for n in range(depth)], self._family.takes_one_tensor)


class ImageTrial:
    """Like a `Trial`."""

    def __init__(self, is_classifier: bool) -> None:
        self._is_classifier = is_classifier

    def stock(self, model: Any) -> Result:
        stand_in, outputs = _StandIn(model), []
        for row, images in zip(*stand_in.rows(), strict=True):
            ids, inputs = torch.from_numpy(row).long()[None], StockImages(stand_in, _CPU).inputs(row[None], [images])
            with _without_a_tower(model, stand_in):
                logits, read = model(input_ids=ids, **inputs, use_cache=False).logits, _read(row, stand_in)
            if self._is_classifier:
                outputs.append(logits)
            else:
                outputs.append(functional.cross_entropy(logits[0, read].float(), ids[0, read + 1], reduction="none"))
        return (joined := torch.cat(outputs)).square().sum(), joined

    def ours(self, model: Any, names: Sequence[str]) -> Result:
        stand_in, found = _StandIn(model), list[Tensor]()
        (rows, images), prefixes = stand_in.rows(), _PREFIXES * ("shared_prefixes" in names)
        Vision(model, stand_in).paths = [""]  # the model is its own tower
        decoder, read = Decoder(model, _CPU, names), [_read(row, stand_in) for row in rows]

        def reduce(losses: Tensor) -> Tensor:
            found.append(losses)
            return losses.square().sum()

        with _without_a_tower(model, stand_in):
            if self._is_classifier:
                return (logits := decoder.class_logits(rows, prefixes, images)).square().sum(), logits
            return decoder.loss(rows, prefixes, read, reduce, images), found[-1]


def _without_a_tower(model: Any, stand_in: _StandIn) -> Any:
    features = partial(stand_in.features, model.get_input_embeddings().weight)
    return overridden([(model.base_model, "get_image_features", features)])


def _read(row: Ids, stand_in: _StandIn) -> NDArray[np.int64]:
    return np.flatnonzero(row[1:] != stand_in.placeholder)[::2]
