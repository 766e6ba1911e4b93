"""What a decoder's forward pass gets beside the tokens of rows with images: padded and stock, or packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from shardtune.model.fast.image_families import IMAGE_FAMILIES
from shardtune.model.fast.image_features import Features, Pixels, Tower, as_tensors
from shardtune.model.fast.row_layout import TwoWay
from shardtune.model.transfers import to_device
from shardtune.model.vision import Vision
from shardtune.packing.images import Image, Images
from shardtune.packing.prefixes import Ids, Packed


class StockImages:
    """The processor's own inputs, for the model's own forward pass and for `generate`."""

    def __init__(self, processor: Any, device: torch.device) -> None:
        self._processor, self._device, self._pixels = processor, device, Pixels(processor.pixels)

    def expect(self, batches: Sequence[Sequence[Image]]) -> None:
        self._pixels.expect((*batch,) for batch in batches[:2])

    def inputs(self, ids: NDArray[Any], images: Sequence[Images]) -> dict[str, Tensor]:
        """For padded tokens [rows, longest]."""
        if not (every := (*chain(*images),)):
            return {}
        return as_tensors(self._pixels.take(every) | self._processor.token_types(ids), self._device)


@dataclass
class EncodedImages(BaseModelOutputWithPooling):
    """In place of the output of `get_image_features`."""

    deepstack_features: list[list[Tensor]] | None = None


def encoded_images(levels: Sequence[Tensor], takes_one_tensor: bool) -> EncodedImages:
    first, *deeper = levels
    fields: Any = {
        "pooler_output": first if takes_one_tensor else [first],
        "deepstack_features": [[one] for one in deeper],
    }
    return EncodedImages(**fields)


class PackedImages:
    def __init__(self, model: Any, vision: Vision, device: torch.device) -> None:
        self._model, self._device, self._family = model, device, IMAGE_FAMILIES[model.config.model_type]
        self._tower, self._placeholder = Tower(model, vision, device), vision.processor.placeholder
        self.expect = self._tower.expect

    def inputs(self, rows: Sequence[Ids], images: Sequence[Images], packed: Packed, own: Any) -> dict[str, Any]:
        """`own` takes this rank's share of an array with a value for each token."""
        features = self._tower.features(chain(*images))
        used = {image.key: image.features for image in chain(*images)}
        firsts = dict(zip(used, np.cumsum([0, *used.values()]).tolist(), strict=False))
        sources = np.zeros(len(packed.ids), np.int64)  # of each placeholder, the number of its feature
        for row, shown, places in zip(rows, images, packed.places, strict=True):
            if shown:
                numbers = [firsts[image.key] + np.arange(image.features) for image in shown]
                sources[places[row == self._placeholder]] = np.concatenate(numbers)
        index = to_device(own(sources)[own(packed.ids) == self._placeholder], self._device)
        levels = zip(*(features[key].levels for key in used), strict=True)
        encoded = encoded_images(
            [torch.cat(one).index_select(0, index) for one in levels], self._family.takes_one_tensor
        )
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": encoded}}
        if self._family.has_grid_positions:
            positions = np.tile(packed.positions, (3, 1))
            for row, shown, places in zip(rows, images, packed.places, strict=True):
                if shown:
                    positions[:, places] = self._grid_positions(row, [features[image.key] for image in shown])
            inputs["position_ids"] = to_device(np.stack([*map(own, positions)])[:, None], self._device)
        return inputs

    def _grid_positions(self, row: Ids, features: Sequence[Features]) -> NDArray[np.int64]:
        """[3, tokens]: the frame, the row and the column."""
        ids, grids = (
            torch.from_numpy(row).long()[None],
            torch.cat([one.grid for one in features if one.grid is not None]),
        )
        types = (ids == self._placeholder).long()
        found, _ = self._model.base_model.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=grids)
        positions: NDArray[np.int64] = found[:, 0].numpy()
        return positions

    def two_way(self, packed: Packed) -> TwoWay | None:
        """A prefix never ends inside an image, so each run of placeholders within a piece is one image."""
        config, is_two_way = self._model.config.get_text_config(), self._family.is_two_way
        if not (windows := {has_window for has_window in (False, True) if is_two_way(config, has_window)}):
            return None
        runs, start = list[range](), 0
        for _, length in packed.pieces:
            is_image = packed.ids[start : start + length] == self._placeholder
            edges = (start + np.flatnonzero(np.diff(is_image, prepend=False, append=False))).tolist()
            runs += map(range, edges[::2], edges[1::2])
            start += length
        return TwoWay(runs, windows)
