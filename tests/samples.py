"""Small labelled images to test with."""

import csv
import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

COUNTS = {"ant": 30, "bee": 16, "cat": 9, "dog": 5, "eel": 3, "fox": 2}
ANIMALS = [
    ["animal", "kind", "kingdom"],
    *([name, "insect", "Animalia"] for name in ("ant", "bee")),
    *([name, "mammal", "Animalia"] for name in ("cat", "dog", "fox")),
    ["eel", "fish", "Animalia"],
]
TEST_IMAGES = 2


def picture(label, number, size=(16, 16)):
    """Its class shows in its colour, and no two are alike."""
    colour = np.random.default_rng(label).integers(40, 216, 3)
    noise = np.random.default_rng([label, number]).normal(0, 30, (4, 4, 3))
    return Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encoded(image, file_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def exif_of(latitude, longitude, day=None):
    exif, tags = Image.Exif(), ExifTags.GPS
    exif.get_ifd(ExifTags.IFD.GPSInfo).update(
        {
            tags.GPSLatitudeRef: "NS"[latitude < 0],
            tags.GPSLatitude: (*divmod(abs(latitude) * 60, 60), 0),
            tags.GPSLongitudeRef: "EW"[longitude < 0],
            tags.GPSLongitude: (*divmod(abs(longitude) * 60, 60), 0),
        }
    )
    if day:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{day} 12:00:00"
    return exif


def fill(folder, counts, first=0, suffix="png", size=lambda number: (16, 16)):
    for label, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            picture(label, number, size(number)).save(folder / name / f"{number:04d}.{suffix}")
    return folder


def class_folders(top, counts=COUNTS, **style):
    fill(top / "train", counts, **style)
    fill(top / "val", dict.fromkeys(counts, 1), first=1000, **style)
    fill(top / "test", dict.fromkeys(counts, TEST_IMAGES), first=2000, **style)
    return top


def photo_size(number):
    return 72 + 8 * (number % 4), 66 + 10 * (number % 3)


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_megadetector(path, frames):
    """`frames` maps each file to its detections as (category, confidence, box), or to None if it failed."""
    images = [
        {"file": file, "detections": [dict(zip(("category", "conf", "bbox"), own, strict=True)) for own in found]}
        if found is not None
        else {"file": file, "failure": "Failure image access", "detections": None}
        for file, found in frames.items()
    ]
    categories = {"1": "animal", "2": "person", "3": "vehicle"}
    Path(path).write_text(
        json.dumps({"info": {"format_version": "1.6"}, "detection_categories": categories, "images": images})
    )
    return Path(path)
