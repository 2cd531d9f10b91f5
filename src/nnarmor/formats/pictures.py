"""Decoding one picture as a viewer shows it."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nnarmor.base import limits
from nnarmor.base.errors import one_line

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA")  # not PostScript


class UnreadableError(Exception):
    """One picture cannot be used; the others still can."""


def _to_array(picture: Image.Image, keep_alpha: bool) -> np.ndarray:
    if picture.width * picture.height > limits.IMAGE_PIXELS:
        raise UnreadableError(f"{picture.width}×{picture.height} is past {limits.IMAGE_PIXELS:,} pixels")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        values = np.asarray(picture)
        if not (values.min() >= 0 and values.max() <= 1):
            raise UnreadableError("float pixels outside 0 to 1; save such images in an .npy array")
        return np.rint(values * 65535).astype(np.uint16)[..., None]
    if picture.mode.startswith("I"):
        return np.asarray(picture).clip(0, 65535).astype(np.uint16)[..., None]
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if keep_alpha:
            return np.asarray(picture)
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    grey = picture.mode in ("1", "L")
    return np.asarray(picture.convert("L"))[..., None] if grey else np.asarray(picture.convert("RGB"))


def decode(source: str | Path | Image.Image, keep_alpha: bool = False) -> np.ndarray:
    """(H, W, C) of uint8 or uint16, upright, and with transparency over white."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of large images and of damaged EXIF
            if isinstance(source, Image.Image):
                return _to_array(source, keep_alpha)
            Image.init()
            with Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN]) as picture:
                return _to_array(picture, keep_alpha)
    except FileNotFoundError as error:
        raise UnreadableError("no such file") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableError("corrupt, or not an image") from error
    except Exception as error:  # a damaged file can raise anything inside a decoder
        raise UnreadableError(one_line(error, 100)) from error
