"""Reading and decoding an image's file. Each function raises `BadRow` with what is wrong, to follow its name."""

import base64
import io
import os
import stat
from contextlib import suppress
from http.client import HTTPException
from urllib.parse import quote, unquote_to_bytes
from urllib.request import Request, urlopen

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardtune.data.records import BadRow

MOST_PIXELS, MOST_BYTES = 80_000_000, 100 * 2**20
# Pillow knows more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_SECONDS = 30
_TOO_MANY_PIXELS = f"has more than {MOST_PIXELS:,} pixels. Scale it down"
_TOO_MANY_BYTES = f"is larger than {MOST_BYTES >> 20} MiB. Scale it down"


def read_file(path: str) -> bytes:
    try:
        if not stat.S_ISREG((facts := os.stat(path)).st_mode):
            raise BadRow("is not a regular file")
        if facts.st_size > MOST_BYTES:
            raise BadRow(_TOO_MANY_BYTES)
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        raise BadRow(f"is missing: there is no file {path[:300]}") from None
    except (OSError, ValueError) as error:
        raise BadRow(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def from_data_url(url: str) -> bytes:
    kind, _, content = url.partition(",")
    try:
        return base64.urlsafe_b64decode(content + "==") if kind.endswith("base64") else unquote_to_bytes(content)
    except ValueError:
        raise BadRow("is not valid base64") from None


def as_data_url(content: bytes) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"


def fetch(address: str) -> bytes:
    try:
        request = Request(quote(address, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "shardtune"})
        with urlopen(request, timeout=_SECONDS) as answer:
            content: bytes = answer.read(MOST_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise BadRow(f"cannot be fetched: {getattr(error, 'reason', error)}") from None
    if len(content) > MOST_BYTES:
        raise BadRow(_TOO_MANY_BYTES)
    return content


def decode(content: bytes) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:  # only the header has been read
            raise BadRow(_TOO_MANY_PIXELS)
        if image.mode in ("F", "I"):
            raise BadRow("has 32 bits for a pixel, whose range is not known. Save it with 8 or 16")
        image.load()
        with suppress(Exception):  # a viewer also ignores an EXIF block that is damaged
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise BadRow(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise BadRow(f"is damaged, or is not one of {', '.join(_FORMATS)}") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each decoder has its own kinds
        raise BadRow(f"is damaged: {error}") from None
