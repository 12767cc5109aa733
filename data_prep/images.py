"""Any image file into an upright, 8-bit RGB JPEG or PNG, and those back into pixels."""

import io
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import xxhash
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from longtail.data_prep.manifest import JPEG, PNG

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_500  # JPEG's own limit
MAX_FILE_BYTES = 1 << 30
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
# Formats that we cannot read are here too: such a photo is reported as bad, not passed over as a non-image.
SUFFIXES = frozenset(
    f".{suffix}"
    for group in (
        "jpg jpeg jpe jfif mpo png webp tif tiff bmp gif avif jp2 ppm pgm pbm",
        "heic heif jxl dng cr2 cr3 nef arw orf raf rw2 dcm",
    )
    for suffix in group.split()
)
_JPEG_START = b"\xff\xd8"
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, which is not used


class BadImage(Exception):
    """An image that is missing or cannot be read. The message is the reason."""


class RegularImage(NamedTuple):
    data: bytes
    encoding: int
    height: int
    width: int
    content: int


def is_image_file(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except (UnidentifiedImageError, ValueError):
        return False
    except (OSError, Image.DecompressionBombError):
        pass  # sharding will say what is wrong with it
    return True


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB")


def read_image_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadImage("no such file")
        check_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise BadImage(str(error.strerror)) from None


def regularise(data: bytes, short_side: int) -> RegularImage:
    """The image as a person sees it, no larger than `short_side` (0: any size). An ordinary JPEG keeps its bytes."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            too_large = 0 < short_side < min(image.size)
            if not too_large and _is_ordinary(image):
                try:
                    return describe(data)
                except ValueError:
                    pass  # libjpeg-turbo objects to something; Pillow decides below whether the picture is whole
            return describe(_encode(image, short_side if too_large else 0))
    except UnidentifiedImageError:
        raise BadImage("not an image in a format that can be read" if data else "empty file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side") from None
    except Exception as error:  # decoders raise many kinds of error for damaged files
        raise BadImage(f"cannot be decoded: {error}") from None


def describe(data: bytes) -> RegularImage:
    pixels = decode(data)
    height, width, _ = pixels.shape
    content = xxhash.xxh3_64_intdigest(pixels.data, seed=width)
    return RegularImage(data, JPEG if data.startswith(_JPEG_START) else PNG, height, width, content)


def decode(data: bytes, rows_needed: int | None = None) -> np.ndarray:
    """The pixels of a regular image. Below `rows_needed` they may be cut off."""
    if not data.startswith(_JPEG_START):
        return np.array(Image.open(io.BytesIO(data), formats=["PNG"]))
    if rows_needed is None:
        return simplejpeg.decode_jpeg(data)
    # Chroma is interpolated from the next rows, so a few more keep the needed ones exact.
    return simplejpeg.decode_jpeg(_shortened(data, rows_needed + 4), strict=False)


def encode_png(pixels: np.ndarray) -> bytes:
    return _saved(Image.fromarray(pixels), "PNG", compress_level=1)


def _shortened(jpeg: bytes, height: int) -> bytes:
    """A baseline JPEG whose header claims at most `height` rows, so that the decoder stops there."""
    at = 2
    while jpeg[at] == 0xFF and 0xC0 <= jpeg[at + 1] < 0xFF:
        if jpeg[at + 1] in _FRAME_MARKERS:
            if jpeg[at + 1] == 0xC0 and height < int.from_bytes(jpeg[at + 5 : at + 7]):
                return b"".join((jpeg[: at + 5], height.to_bytes(2), memoryview(jpeg)[at + 7 :]))
            break
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return jpeg


def _is_ordinary(image: Image.Image) -> bool:
    return (
        image.format in ("JPEG", "PNG")
        and image.mode == "RGB"
        and not image.has_transparency_data
        and not any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
        and image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9)
    )


def _encode(image: Image.Image, short_side: int) -> bytes:
    was_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
    if short_side:
        scale = short_side / min(image.size)
        long_side = round(max(image.size) * scale)
        image.draft(None, (2 * short_side, 2 * short_side))
    ImageOps.exif_transpose(image, in_place=True)
    image = _to_rgb(image)
    if short_side:
        size = (long_side, short_side) if image.width > image.height else (short_side, long_side)
        return _saved(image.resize(size, Image.Resampling.BICUBIC), "JPEG", quality=90)
    return _saved(image, "JPEG", quality=95, subsampling=0) if was_lossy else _saved(image, "PNG", compress_level=1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        values = np.asarray(image)
        white = (
            65535
            if image.mode.startswith("I;16")
            else next((w for w in (1, 255, 65535) if values.max() <= w), values.max())
        )
        grey = np.nan_to_num(values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _saved(image: Image.Image, file_format: str, **options: int) -> bytes:
    image.info.clear()  # a profile or orientation of the old pixels must not be written beside the new
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
