"""`shard --short-side 320` against a ten-line OpenCV script, in CPU time on one core, and the picture quality of both.

python -m tests.benchmarks.converting PHOTO_FOLDERS

The photos are enlarged to 800 px and to 12 megapixels. They are also tiled to 12 megapixels, which keeps their detail
and gives files of a camera's size. Imports are not timed. It needs opencv-python.
"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
import webdataset
from PIL import Image, ImageOps

from longtail.common.machine import keep_freed_memory
from longtail.data_prep.dataset.manifest import Decoding
from longtail.data_prep.images.decode import decode, regularise
from tests.benchmarks.racing import race, report, sharded

SHORT_SIDE = 320
ROUNDS = 5
BY_PILLOW = Decoding(resizer="pillow")
IMAGES_PER_CLASS = 12
LARGE_SIZE, TILE = (4000, 3000), (1000, 750)


def by_opencv(data):
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    scale = SHORT_SIDE / min(image.shape[:2])
    if scale < 1:
        size = round(image.shape[1] * scale), round(image.shape[0] * scale)
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def opencv_script(photos, out):
    out.mkdir()
    with webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=1000, verbose=0) as writer:
        for label, folder in enumerate(sorted(photos.iterdir())):
            for file in folder.iterdir():
                writer.write({"__key__": f"{label}-{file.stem}", "jpg": by_opencv(file.read_bytes()), "cls": label})


def enlarged(photos, long_side):
    for photo in photos:
        yield ImageOps.contain(photo, (long_side, long_side), Image.Resampling.BICUBIC)


def tiled(photos):
    while True:
        large = Image.new("RGB", LARGE_SIZE)
        for corner in itertools.product(*(range(0, whole, part) for whole, part in zip(LARGE_SIZE, TILE, strict=True))):
            large.paste(ImageOps.fit(next(photos), TILE), corner)
        yield large


def class_folders(photos, count, quality, out):
    for number, photo in enumerate(itertools.islice(photos, count)):
        (folder := out / str(number // IMAGES_PER_CLASS)).mkdir(parents=True, exist_ok=True)
        photo.save(folder / f"{number}.jpg", quality=quality)
    return out


def report_quality(files):
    """Print the mean PSNR against a Lanczos resize of the whole photo."""
    converters = {
        "ours": lambda data: regularise(data, SHORT_SIDE).data,
        "by Pillow": lambda data: regularise(data, SHORT_SIDE, None, BY_PILLOW).data,
        "OpenCV": by_opencv,
    }
    decibels = {name: [] for name in converters}
    for file in files:
        whole = Image.open(file)
        for name, convert in converters.items() if min(whole.size) > SHORT_SIDE else ():
            pixels = decode(convert(file.read_bytes())).astype(float)
            error = pixels - np.asarray(whole.resize(pixels.shape[1::-1], Image.Resampling.LANCZOS))
            decibels[name].append(10 * np.log10(255**2 / (error**2).mean()))
    print(", ".join(f"{name} {np.mean(values):.2f} dB" for name, values in decibels.items()))


def compare(photos, out):
    files = sorted(photos.glob("*/*"))

    def contestant(convert):
        def work():
            convert()
            shutil.rmtree(out)
            return len(files)

        return work

    contestants = {
        "shard": lambda: sharded(photos, out, short_side=SHORT_SIDE, workers=1),
        "by Pillow": lambda: sharded(photos, out, short_side=SHORT_SIDE, workers=1, decoding=BY_PILLOW),
        "OpenCV": lambda: opencv_script(photos, out),
    }
    rates = race({name: contestant(convert) for name, convert in contestants.items()}, ROUNDS)
    print(f"{photos.name}: {len(files)} photos of {np.mean([file.stat().st_size for file in files]) / 1e3:,.0f} KB")
    report(rates, "shard", "OpenCV")
    report(rates, "shard", "by Pillow")
    report_quality(files[::6])


def main(given):
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    keep_freed_memory()  # Sharding's worker processes do this. Here it applies to all contestants.

    def photos():
        originals = (Image.open(file).convert("RGB") for file in itertools.cycle(sorted(given.glob("*/*"))))
        return (version for photo in originals for version in (photo, ImageOps.flip(photo)))

    kinds = {
        "800 px": (enlarged(photos(), 800), 540, 97),
        "12 megapixels, enlarged": ((ImageOps.fit(photo, LARGE_SIZE) for photo in photos()), 24, 95),
        "12 megapixels, tiled": (tiled(photos()), 24, 95),
    }
    with tempfile.TemporaryDirectory() as top:
        for name, kind in kinds.items():
            compare(class_folders(*kind, Path(top, name)), Path(top, "out"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
