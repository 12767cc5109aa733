"""`shard --short-side 320` against a ten-line OpenCV script, in CPU time on one core, and the picture quality of both.

python -m tests.benchmarks.converting PHOTO_FOLDERS

The photos are enlarged to 800 px. For 12 megapixels they are tiled, which keeps their detail and gives files of a
camera's size. Imports are not timed. It needs opencv-python.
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
from tests.benchmarks.photos import rescaled_photos
from tests.benchmarks.racing import race, report, sharded

SHORT_SIDE = 320
ROUNDS = 5
LARGE_PHOTOS, LARGE_SIZE, TILE = 32, (4000, 3000), (1000, 750)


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


def large_photos(given, out):
    files = itertools.cycle(sorted(given.glob("*/*")))
    for number in range(LARGE_PHOTOS):
        photo = Image.new("RGB", LARGE_SIZE)
        for corner in itertools.product(*(range(0, whole, part) for whole, part in zip(LARGE_SIZE, TILE, strict=True))):
            photo.paste(ImageOps.fit(Image.open(next(files)).convert("RGB"), TILE), corner)
        (out / str(number % 2)).mkdir(parents=True, exist_ok=True)
        photo.save(out / str(number % 2) / f"{number}.jpg", quality=95)
    return out


def report_quality(files):
    """Print the mean PSNR against a Lanczos resize of the whole photo."""
    converters = {
        "ours": lambda data: regularise(data, SHORT_SIDE).data,
        "format 3": lambda data: regularise(data, SHORT_SIDE, None, Decoding(resizer="pillow")).data,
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
        "format 3": lambda: sharded(photos, out, short_side=SHORT_SIDE, workers=1, decoding=Decoding(resizer="pillow")),
        "OpenCV": lambda: opencv_script(photos, out),
    }
    rates = race({name: contestant(convert) for name, convert in contestants.items()}, ROUNDS)
    print(f"{photos.name}: {len(files)} photos of {np.mean([file.stat().st_size for file in files]) / 1e3:,.0f} KB")
    report(rates, "shard", "OpenCV")
    report(rates, "shard", "format 3")
    report_quality(files[::4])


def main(given):
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    keep_freed_memory()  # Sharding's worker processes do this. Here it applies to all contestants.
    with tempfile.TemporaryDirectory() as top:
        compare(rescaled_photos(given, Path(top, "800 px"), 800), Path(top, "out"))
        compare(large_photos(given, Path(top, "12 megapixels")), Path(top, "out"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
