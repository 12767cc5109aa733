"""Turns what `predict` accepts (files, folders, bytes, PIL images and arrays) into the bytes of image files."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.urls import is_url
from longtail.data_prep.images.boxes import Box
from longtail.data_prep.images.circumstances import UNKNOWN_CIRCUMSTANCES, Circumstances
from longtail.data_prep.images.decode import BadImage, check_file_size, read_image_file
from longtail.data_prep.sources.files.places import ImageWalk

OneImage = AnyPath | bytes | bytearray | memoryview | Image.Image | np.ndarray
Images = OneImage | Iterable[OneImage]
# The longest line in a list of files, in bytes. It is four times the longest path that Linux can open.
LONGEST_LINE = 1 << 14
_IN_MEMORY = (bytes, bytearray, memoryview, Image.Image, np.ndarray)


class StoredImage(NamedTuple):
    """An image from a shard set. Sharding has already rotated it upright and converted it to RGB."""

    pixels: Callable[[], np.ndarray]
    content: int


class Input(NamedTuple):
    """An image to predict, and the name to show for it in the output."""

    name: str
    image: OneImage | StoredImage | BadImage  # A `BadImage` says why a remote file could not be fetched.
    # The place, date and site from a table. They override the EXIF data.
    circumstances: Circumstances = UNKNOWN_CIRCUMSTANCES
    box: Box | None = None

    def file_bytes(self) -> bytes:
        """Return the image as the bytes of a file, or raise `BadImage` with the reason why that is impossible."""
        assert not isinstance(self.image, StoredImage)
        if isinstance(self.image, BadImage):
            raise self.image
        if isinstance(self.image, str | os.PathLike):
            return read_image_file(Path(self.image))
        if isinstance(self.image, np.ndarray):
            return _to_tiff(_from_array(self.image))
        if isinstance(self.image, Image.Image):
            return _to_tiff(self.image)
        check_file_size(len(self.image))
        return bytes(self.image)


def check_count(value: object, name: str) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def named_inputs(images: Images) -> Iterator[Input]:
    """Yield an `Input` for each image, expanding folders. An image in memory gets a name such as `<image 0>`."""
    # Dictionaries, open files, data frames and tensors are iterable, but are not lists of images. Treat each as one
    # item, so that it is rejected below.
    is_unsupported = (
        isinstance(images, Mapping | io.IOBase) or hasattr(images, "columns") or hasattr(images, "__dlpack__")
    )
    is_stack = isinstance(images, np.ndarray) and (images.ndim == 4 or (images.ndim == 1 and images.dtype.kind in "OU"))
    is_one = not is_stack and (is_unsupported or isinstance(images, (str, os.PathLike, *_IN_MEMORY)))
    for position, image in enumerate(images if isinstance(images, Iterable) and not is_one else [images]):
        if isinstance(image, str | os.PathLike):
            yield from (Input(str(file), file) for file in image_files(image))
        elif isinstance(image, _IN_MEMORY):
            yield Input(f"<image {position}>", _snapshot(image))
        else:
            raise UserError(f"Give paths, bytes, PIL images or NumPy arrays, not {type(image).__name__}.")


def image_files(given: AnyPath) -> Iterator[Path]:
    """Yield the given file, or the images below the given folder in order of name."""
    path = local_path(given, "An image")
    if not os.path.exists(given):  # noqa: PTH110 (A Path would take "" for the current folder.)
        raise UserError(f"{given or repr('')} does not exist.")
    files = ImageWalk().images(path) if path.is_dir() else iter([path])
    if (first := next(files, None)) is None:
        raise UserError(f"{path} holds no images.")
    yield first
    yield from files


def listed_files(listing: Path) -> Iterator[Path | str]:
    """Yield the images listed in a file, one per line; `-` is standard input. Paths are `Path`s, URLs are strings."""
    is_empty = True
    with nullcontext(sys.stdin.buffer) if str(listing) == "-" else listing.open("rb") as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), b""), start=1):
            if b"\0" in line or len(line) == LONGEST_LINE:
                raise UserError(f"{listing}, line {number}, is no path. Save the list as UTF-8, one path to a line.")
            name = os.fsdecode(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n"))
            if name.strip():
                is_empty = False
                name = name if os.path.lexists(name) else name.strip().strip('"')
                if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for a name that is too long.)
                    yield from image_files(name)
                else:
                    yield name if is_url(name) else Path(name)
    if is_empty:
        raise UserError(f"{listing} names no images.")


def _snapshot(image: OneImage) -> OneImage:
    """Copy an image, because the caller's generator may close or overwrite it before it has been decoded."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if not isinstance(image, Image.Image):
        return bytes(image)  # type: ignore[arg-type]
    try:
        return ImageOps.exif_transpose(image)
    except (OSError, ValueError, AssertionError) as error:
        raise UserError(f"A PIL image cannot be loaded; is its file closed or damaged? {error}") from None


def _from_array(array: np.ndarray) -> Image.Image:
    array = array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8
    is_grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    if not array.size or not (is_colour or is_grey):
        raise BadImage(
            f"an array of {array.dtype} with shape {array.shape} is no image. "
            "Give uint8 as height × width × 3 (RGB) or × 4 (RGBA), or grey uint8 or uint16 as height × width"
        )
    return Image.fromarray(array)


def _to_tiff(image: Image.Image) -> bytes:
    """Encode an image as an uncompressed TIFF, which is quick to write and supports every bit depth."""
    if not image.width * image.height:
        raise BadImage(f"it has no pixels, being {image.width} wide and {image.height} high")
    if image.has_transparency_data or not image.mode.startswith(("I", "F", "CMYK")):
        # A grey image stays grey, because its colour profile is not valid for RGB.
        colours = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
        image = image.convert(f"{colours}A" if image.has_transparency_data else colours)
    elif image.mode == "I;16N":  # Pillow cannot write this mode. By way of numpy, it becomes I;16.
        image = Image.fromarray(np.asarray(image))
    else:
        image = image.copy()  # The caller's image must keep its `info`.
    image.info = {"icc_profile": image.info.get("icc_profile")}
    file = io.BytesIO()
    image.save(file, "TIFF", compression="raw")
    return file.getvalue()
