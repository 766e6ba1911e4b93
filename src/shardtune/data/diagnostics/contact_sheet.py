"""Some images side by side in one file, as training decodes them."""

import math
from collections.abc import Sequence

from PIL import Image as Pillow
from PIL import ImageDraw

from shardtune.data.images.processor import picture_of
from shardtune.errors import UserError
from shardtune.packing.images import Image

_CELL, _CAPTION, _COLUMNS, _MOST = 200, 20, 4, 24
_CAPTION_CHARACTERS = 30


def save_contact_sheet(images: Sequence[Image], path: str) -> None:
    """It replaces no file, since a slip could name one of the data's."""
    images = images[:_MOST]
    size = _CELL * min(len(images), _COLUMNS), (_CELL + _CAPTION) * math.ceil(len(images) / _COLUMNS)
    draw = ImageDraw.Draw(sheet := Pillow.new("RGB", size, "lightgrey"))
    for number, image in enumerate(images):
        left, top = _CELL * (number % _COLUMNS) + 4, (_CELL + _CAPTION) * (number // _COLUMNS) + 4
        (picture := picture_of(image)).thumbnail((_CELL - 8, _CELL - 8))
        sheet.paste(picture, (left, top))
        draw.text((left, top + _CELL - 4), ascii(image.name)[1:-1][-_CAPTION_CHARACTERS:], "black")
    try:
        with open(path, "xb") as file:
            sheet.save(file, "PNG")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
