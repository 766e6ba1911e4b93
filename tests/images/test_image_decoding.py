"""From an image's file to its pixels."""

import io

import numpy as np
import pytest
from PIL import Image

from shardtune.data.images.files import decode
from shardtune.data.records import BadRow


def saved_as(image, kind, **settings):
    image.save(buffer := io.BytesIO(), kind, **settings)
    return buffer.getvalue()


def test_files_are_decoded_as_a_viewer_shows_them():
    pixels = np.zeros((2, 4, 3), np.uint8)
    pixels[0, 0] = 255, 0, 0
    (exif := Image.Exif())[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(decode(saved_as(Image.fromarray(pixels), "PNG", exif=exif)), np.rot90(pixels, -1))
    palette = Image.new("P", (4, 2))
    palette.putpalette([9, 9, 9])
    for content, colour in (
        (saved_as(Image.new("RGBA", (4, 2), (255, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved_as(Image.new("LA", (4, 2), (0, 128)), "PNG"), (127, 127, 127)),
        (saved_as(palette, "GIF", transparency=0), (255, 255, 255)),
        (saved_as(Image.new("L", (4, 2), 70), "JPEG"), (70, 70, 70)),
        (saved_as(Image.new("I;16", (4, 2), 70 * 257), "PNG"), (70, 70, 70)),
        (saved_as(Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ):
        assert decode(content).mode == "RGB" and decode(content).getpixel((0, 0)) == colour


def test_a_damaged_exif_block_is_ignored_and_a_damaged_avif_is_a_bad_row():
    picture = Image.new("RGB", (16, 8), (255, 0, 0))
    assert decode(saved_as(picture, "PNG", exif=b"Exif\0\0nonsense")).tobytes() == picture.tobytes()
    whole = saved_as(picture, "AVIF")
    assert decode(whole).size == (16, 8)
    with pytest.raises(BadRow, match="is damaged"):
        decode(whole[: whole.index(b"mdat") + 4].ljust(len(whole), b"\0"))
