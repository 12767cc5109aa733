"""Reading a torch or Hugging Face data set, by writing it out as image files and a label file.

Everything that `shard` does with a label file then applies: finding the columns, groups, queries and parallel workers.
"""

import csv
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from longtail.common.errors import UserError
from longtail.common.terminal import progress

Row = dict[str, Any]  # The image is under "path", and the other keys are the columns of the label file.


def is_dataset(source: object) -> bool:
    """Tell a torch `Dataset`, or a Hugging Face data set or dictionary of them, without importing either library."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(source).__mro__}
    hugging_face = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return ("torch", "Dataset") in bases or any(("datasets", name) in bases for name in hugging_face)


def write_dataset(dataset: Any, folder: Path, name: str) -> Path:
    """Write the images that are not files already into `folder`, and return the label file `NAME.csv` there."""
    parts = dict(dataset) if isinstance(dataset, Mapping) else {None: dataset}
    rows = (
        row | ({"split": split} if split else {})
        for split, part in parts.items()
        for row in (_hugging_face_rows(part) if hasattr(part, "cast_column") else _torch_rows(part))
    )
    (folder / name).mkdir()
    total = sum(len(part) for part in parts.values() if hasattr(part, "__len__"))
    table, writer = folder / f"{name}.csv", None
    with table.open("w", newline="", encoding="utf-8") as file, progress(f"Reading {name}", total or None) as advance:
        for number, row in enumerate(rows):
            if writer is None:
                writer = csv.DictWriter(file, list(row), quoting=csv.QUOTE_ALL)
                writer.writeheader()
            writer.writerow(row | {"path": _as_file(row["path"], folder, f"{name}/{number:09d}")})
            advance(1)
    if writer is None:
        raise UserError("The data set is empty.")
    return table


def _torch_rows(dataset: Any) -> Iterator[Row]:
    from torch.utils.data import IterableDataset, Subset
    from torchvision.datasets import ImageFolder

    whole = dataset
    while isinstance(whole, Subset):
        whole = whole.dataset
    classes = getattr(whole, "classes", None)
    if getattr(whole, "transform", None) or getattr(whole, "target_transform", None):
        raise UserError("The data set has a transform, whose changes would be stored for good. Make it without one.")
    # Taking ImageFolder's files keeps their names and metadata, and avoids compressing them again.
    source = dataset.samples if type(dataset) is ImageFolder else dataset
    items: Iterable[Any] = source if isinstance(source, IterableDataset) else (source[at] for at in range(len(source)))
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise UserError("Each item of a torch data set must be a pair of an image and its label.")
        label = item[1].tolist() if hasattr(item[1], "tolist") else item[1]
        if not isinstance(label, str | Integral):
            raise UserError(f"Each label must be one class's name or number, not a {type(label).__name__}.")
        yield {"path": item[0], "label": _class_name(label, classes)}


def _hugging_face_rows(dataset: Any) -> Iterator[Row]:
    import datasets

    features = dataset.features or {}
    images = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    if len(images) != 1:
        raise UserError(
            f"The data set must have one column of the type Image, but it has {len(images)}. Its columns are "
            f"{', '.join(features) or 'unknown'}. Use its cast_column or remove_columns."
        )
    # A column that is already called `path` keeps its values under another name.
    titles = {
        name: "original_path" if name == "path" else name
        for name, feature in features.items()
        if isinstance(feature, datasets.Value | datasets.ClassLabel)
    }
    for item in dataset.with_format(None).cast_column(images[0], datasets.Image(decode=False)):
        image = item[images[0]] or {"bytes": b""}
        cells = {
            title: _class_name(item[name], getattr(features[name], "names", None)) for name, title in titles.items()
        }
        yield {"path": image["path"] if image["bytes"] is None else image["bytes"], **cells}


def _class_name(label: Any, classes: Any) -> Any:
    """Return the name of a class that is given by its number. A negative number means that there is no label."""
    if classes is None or not isinstance(label, Integral):
        return label
    if int(label) >= len(classes):
        raise UserError(f"The data set has the label {label}, but names only {len(classes):,} classes.")
    return classes[label] if int(label) >= 0 else ""


def _as_file(image: Any, folder: Path, stem: str) -> str:
    """Return the path of a file that holds the image, relative to `folder` if this function has written it."""
    if isinstance(image, str | os.PathLike):
        return str(Path(image).absolute())
    if not isinstance(image, bytes):
        picture = image if isinstance(image, Image.Image) else _from_array(image)
        # PNG cannot hold every mode, but is stored without another conversion where it can.
        file_format = "PNG" if picture.mode in ("RGB", "L") else "TIFF"
        picture.save(file := io.BytesIO(), file_format, compress_level=1, exif=picture.getexif())
        image = file.getvalue()
    # The extension only marks the file as an image. Its content decides how it is decoded.
    name = stem + (".png" if image.startswith(b"\x89PNG") else ".jpg")
    (folder / name).write_bytes(image)
    # `shard` recognises a file by its size and time. A time that follows from the content lets the same call resume.
    os.utime(folder / name, (0, zlib.crc32(image) >> 1))
    return name


def _from_array(image: Any) -> Image.Image:
    pixels = np.asarray(image)
    if pixels.ndim == 3 and not isinstance(image, np.ndarray):  # A tensor has its channels first.
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or pixels.ndim < 2:
        raise UserError(
            "Each image must be a PIL image, a path, a file's bytes, or uint8 pixels: an array of height × width × "
            f"channels, or a tensor with its channels first. This one is {pixels.dtype} of shape {np.shape(image)}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
