"""Converting any image file to the form that shard sets store, and decoding that form.

The stored form is called a *regular* image. It is an upright 8-bit RGB JPEG or PNG.
"""

import errno
import importlib.util
import io
import re
import stat
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import xxhash
from PIL import ExifTags, Image, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from longtail.data_prep.dataset.manifest import JPEG, PNG, Decoding
from longtail.data_prep.images.bit_depth import MOST_CLIPPED, deep_values, is_deep, peak_of, to_8_bits
from longtail.data_prep.images.boxes import Box, MisplacedBox
from longtail.data_prep.images.color_profiles import transform_to_srgb
from longtail.data_prep.images.metadata import (
    JPEG_START,
    WIPED_SECTOR,
    Shot,
    bare_jpeg,
    bare_png,
    has_wiped_sector,
    shot_of,
)
from longtail.data_prep.images.perceptual_hash import signature_of
from longtail.data_prep.images.resizing import resize

MAX_PIXELS = 250_000_000
MAX_SIDE = 65_500  # This is the limit of the JPEG format.
MAX_FILE_BYTES = 1 << 30
SHRUNK_QUALITY = 90
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
# This includes formats that cannot be decoded, such as camera raw files, so that those files are reported as errors and
# not silently skipped.
SUFFIXES = frozenset(
    f".{suffix}"
    for group in (
        "jpg jpeg jpe jfif mpo png webp tif tiff bmp gif avif jp2 ppm pgm pbm heic heif hif",
        "jxl dng cr2 cr3 nef arw orf raf rw2 dcm",
    )
    for suffix in group.split()
)
_HEIC_START = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)
_CORRUPT = "its JPEG data is corrupt or ends early"
_MOST_SPARE_BYTES = 16  # Some encoders leave a few bytes after a JPEG's last block.
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_TURNED = range(2, 9)  # These EXIF orientations mean that the image is not stored upright.
_SUBFILE_TYPE, _IS_PREVIEW_OR_MASK = 254, 0b101  # TIFF's NewSubfileType tag, and its preview and mask bits.
_MOST_PREVIEWS = 32
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)

DEFAULT_DECODING = Decoding()

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # Pillow warns about odd metadata, which is not used here.


class BadImage(Exception):
    """An image that is missing or cannot be read. The message is the reason."""


class PassingFailure(BadImage):
    """A transient failure, such as an I/O error. The same image may be readable next time."""


class RegularImage(NamedTuple):
    """An image in its stored form (an upright 8-bit RGB JPEG or PNG), with its size, hashes and camera details."""

    data: bytes
    encoding: int
    height: int
    width: int
    content: int  # This is a hash of the pixels.
    signature: bytes = b""
    shot: Shot | None = None
    peak: int | None = None  # The brightest value, ignoring hot pixels. Set only for files of more than 8 bits.
    has_more: bool = False  # True if the source had further pages or frames.


def is_image_file(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if not _HEIC_START.match(file.read(12)):
                Image.open(file, formats=FORMATS)
    except (UnidentifiedImageError, ValueError):
        return False
    except (OSError, Image.DecompressionBombError):
        pass  # Sharding will report what is wrong with the file.
    return True


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB")


def read_image_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadImage("no such file")
        check_file_size(status.st_size)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_SUCH_FILE:
            raise PassingFailure(str(error.strerror)) from None
        raise BadImage("no such file") from None


def reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


def regularise(
    data: bytes,
    short_side: int,
    white_level: int | None = None,
    decoding: Decoding = DEFAULT_DECODING,
    box: Box | None = None,
) -> RegularImage:
    """Convert an image file to an upright 8-bit RGB JPEG or PNG without metadata.

    A JPEG or PNG that needs no conversion is not recompressed.

    Args:
        data: The file's bytes.
        short_side: A larger image is shrunk to this. With 0, no image is shrunk.
        white_level: The value that becomes white in an image of more than 8 bits: a set's `Manifest.white_level`.
        decoding: A set's `Manifest.decoding`.
        box: The image is cropped around this box, before it is shrunk.

    Raises:
        BadImage: With the reason why the image cannot be used.
    """
    image, pixels = regular_pixels(data, short_side, white_level, decoding, box)
    return image._replace(signature=signature_of(pixels).tobytes())


def regular_pixels(
    data: bytes, short_side: int, white_level: int | None, decoding: Decoding, box: Box | None = None
) -> tuple[RegularImage, np.ndarray]:
    """Convert an image file as `regularise` does, but skip the perceptual hash and also return the pixels."""
    try:
        with open_image(data) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            has_more = _has_more_pictures(image, data)
            if has_more and image.format == "TIFF" and not decoding.first_page:
                raise BadImage("has several pages: save each as a file, or shard with --first-page")
            regular, pixels = _regular(image, data, short_side, white_level, decoding, box)
            return regular._replace(has_more=has_more), pixels
    except BadImage:
        raise
    except MisplacedBox as reason:
        raise BadImage(str(reason)) from None
    except UnidentifiedImageError:
        raise BadImage("not an image in a format that can be read" if data else "empty file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"over the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side") from None
    except Exception as error:  # Decoders raise many kinds of error for damaged files.
        if _is_out_of_memory(error):
            raise PassingFailure("out of memory") from None
        raise BadImage(f"cannot be decoded: {error}") from None


def decode(data: bytes, rows_needed: int | None = None) -> np.ndarray:
    """Decode a stored JPEG or PNG into RGB pixels.

    If `rows_needed` is given, only that many pixel rows from the top are sure to be decoded, which is faster.
    """
    if not data.startswith(JPEG_START):
        return np.array(Image.open(io.BytesIO(data), formats=["PNG"]))
    if rows_needed is None:
        return simplejpeg.decode_jpeg(data)
    # The decoder interpolates chroma from neighbouring rows. Decoding 4 extra rows keeps the requested rows exact.
    return simplejpeg.decode_jpeg(_shortened(data, rows_needed + 4), strict=False)


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420")


def encode_png(pixels: np.ndarray) -> bytes:
    return _saved(Image.fromarray(pixels), "PNG", compress_level=1)


def _shortened(jpeg: bytes, height: int) -> bytes:
    """Rewrite a baseline JPEG's header to claim at most `height` rows, so that the decoder stops there."""
    at = 2
    while jpeg[at] == 0xFF and 0xC0 <= jpeg[at + 1] < 0xFF:
        if jpeg[at + 1] in _FRAME_MARKERS:
            if jpeg[at + 1] == 0xC0 and height < int.from_bytes(jpeg[at + 5 : at + 7]):
                return b"".join((jpeg[: at + 5], height.to_bytes(2), memoryview(jpeg)[at + 7 :]))
            break
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return jpeg


def open_image(data: bytes) -> Image.Image:
    """Open a file in any format that can be read, without decoding its pixels yet."""
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if not _HEIC_START.match(data):
            raise
    if not reads_heic():
        raise BadImage("HEIC needs the 'heic' extra: run pip install '.[heic]' in longtail's folder")
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(data))


def _has_more_pictures(image: Image.Image, data: bytes) -> bool:
    """Return whether the file has more than one frame or page. A TIFF's reduced-size previews do not count."""
    # MPO and HEIF files may hold several images, but they mark one as the main image, so nothing is lost.
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    with TiffImagePlugin.TiffImageFile(io.BytesIO(data)) as pages:
        for number, page in enumerate(ImageSequence.Iterator(pages)):
            scale = page.width / image.width
            is_smaller_copy = scale <= 0.51 and abs(page.height - scale * image.height) <= 2
            is_preview = is_smaller_copy or pages.tag_v2.get(_SUBFILE_TYPE, 0) & _IS_PREVIEW_OR_MASK
            if number > _MOST_PREVIEWS or (number and not is_preview):
                return True
    return False


def _regular(
    image: Image.Image, data: bytes, short_side: int, white_level: int | None, decoding: Decoding, box: Box | None
) -> tuple[RegularImage, np.ndarray]:
    """Convert an opened image to an upright 8-bit RGB JPEG or PNG.

    `data` holds the bytes of the image's file. They are reused without recompression if no conversion is needed.
    """
    deep = is_deep(image)  # This must run before the pixels are loaded.
    shot, peak = shot_of(image), None
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    to_srgb = transform_to_srgb(image) if decoding.colour_profiles else None
    shrink_to, long_side = (0, 0) if box else _shrunk_sides(image, short_side)
    changes = box or shrink_to or deep or to_srgb or image.has_transparency_data or orientation in _TURNED
    ordinary = image.mode == "RGB" and not changes
    was_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")

    def shrunk_size(width: int, height: int) -> tuple[int, int]:
        return (long_side, shrink_to) if width > height else (shrink_to, long_side)

    if shrink_to:
        # `draft` makes the JPEG decoder downscale by 2, 4 or 8. Keep at least twice the final size, because a smaller
        # intermediate image would make the result blurrier.
        image.draft(None, (2 * shrink_to, 2 * shrink_to))

    if ordinary and image.format == "PNG":
        return _described(bare_png(data), np.asarray(image), shot)
    if image.format in ("JPEG", "MPO") and (pixels := _checked_pixels(bare := bare_jpeg(data), image)) is not None:
        if ordinary and image.format == "JPEG":
            return _described(bare, pixels, shot)
        if shrink_to and decoding.resizer == "torch":
            width, height = shrunk_size(*image.size)
            pixels = resize(pixels, height, width, "bicubic")
            if not to_srgb and orientation not in _TURNED:  # Most photos need no colour conversion or rotation.
                data = encode_jpeg(pixels, SHRUNK_QUALITY)
                return _described(data, decode(data), shot)
        image = Image.fromarray(pixels)
        image.getexif()[ExifTags.Base.Orientation] = orientation if orientation in _TURNED else 1
        ImageOps.exif_transpose(image, in_place=True)
    elif deep:
        values = deep_values(image, data)
        peak = peak_of(values)
        if white_level and (values > white_level).mean() > MOST_CLIPPED:
            raise BadImage(f"has values up to {peak:,}, but white is {white_level:,} in the set's images")
        image = to_8_bits(image, values, peak, white_level)
    else:
        ImageOps.exif_transpose(image, in_place=True)

    if box:
        image = image.crop(box.region(image.size, orientation, decoding.box_margin or 0))
        shrink_to, long_side = _shrunk_sides(image, short_side)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = to_srgb.input_mode if to_srgb else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if shrink_to:
        image = image.resize(shrunk_size(*image.size), Image.Resampling.BICUBIC)
    if to_srgb:  # This comes after shrinking, which leaves far fewer pixels to convert.
        image = to_srgb.apply(image)
    if shrink_to:
        data = _saved(image, "JPEG", quality=SHRUNK_QUALITY)
    else:
        data = _saved(image, "JPEG", quality=95, subsampling=0) if was_lossy else _saved(image, "PNG", compress_level=1)
    return _described(data, decode(data), shot, peak)


def _shrunk_sides(image: Image.Image, short_side: int) -> tuple[int, int]:
    """Return the short and the long side to shrink an image to, or zeros if it is small enough."""
    shrink_to = short_side if short_side < min(image.size) else 0
    return shrink_to, round(max(image.size) * shrink_to / min(image.size))


def _described(
    data: bytes, pixels: np.ndarray, shot: Shot | None, peak: int | None = None
) -> tuple[RegularImage, np.ndarray]:
    height, width, _ = pixels.shape
    content = xxhash.xxh3_64_intdigest(pixels.data, seed=width)
    encoding = JPEG if data.startswith(JPEG_START) else PNG
    return RegularImage(data, encoding, height, width, content, shot=shot, peak=peak), pixels


def _checked_pixels(jpeg: bytes, image: Image.Image) -> np.ndarray | None:
    """Decode a JPEG with libjpeg-turbo, which detects damage that Pillow silently fills in.

    Returns the RGB pixels, resized by the decoder to `image.size`. Returns None if the file is undamaged but needs
    Pillow's decoder, as a CMYK file does.
    """
    if has_wiped_sector(jpeg):
        raise BadImage(_CORRUPT)
    is_cmyk = image.mode == "CMYK"
    width, height = image.size if image.decoderconfig else (0, 0)  # type: ignore[attr-defined]
    try:
        pixels = simplejpeg.decode_jpeg(jpeg, "CMYK" if is_cmyk else "RGB", min_height=height, min_width=width)
    except ValueError as objection:
        if _is_out_of_memory(objection):
            raise
        if _is_damage(str(objection), jpeg):
            raise BadImage(_CORRUPT) from None
        return None
    return None if is_cmyk else pixels


def _is_damage(objection: str, jpeg: bytes) -> bool:
    spare = re.search(r"(\d+) extraneous bytes before marker", objection)
    if not spare:
        return bool(re.search("corrupt|premature", objection, re.IGNORECASE))
    # Corrupt data makes the decoder finish early and report unread bytes. Those bytes are harmless if they are only
    # padding, which is one byte value repeated at the end of the file.
    unpadded = jpeg[:-2].rstrip(jpeg[-3:-2])
    return abs(int(spare[1]) - (len(jpeg) - 2 - len(unpadded))) > _MOST_SPARE_BYTES or WIPED_SECTOR in unpadded


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(
        re.search("(out of|insufficient) memory|memory alloc", str(error), re.I)
    )


def _saved(image: Image.Image, file_format: str, **options: int) -> bytes:
    # The source's profile and orientation no longer describe these pixels. They are cleared from a copy, because an
    # image that Pillow opened may keep its decoder's state in `info`.
    image = image.copy()
    image.info.clear()
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
