import itertools

import numpy as np
from PIL import Image, ImageOps

from longtail.data_prep.images.decode import encode_jpeg
from longtail.data_prep.images.resizing import resize
from tests.samples import picture


def repeated_photos(given, top, count):
    """Two class folders of `count` links to the given JPEGs, or to generated ones of ImageNet's usual size."""
    files = (
        sorted(file.resolve() for file in given.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg")) if given else []
    )
    for number in range(0 if files else 16):
        grain = np.random.default_rng(number).normal(0, 14, (375, 500, 1))
        files.append(top / f"{number}.jpg")
        Image.fromarray((np.asarray(picture(0, number, (500, 375))) + grain).clip(0, 255).astype(np.uint8)).save(
            files[-1], quality=92
        )
    for number, file in zip(range(count), itertools.cycle(files)):
        (top / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (top / "photos" / str(number % 2) / f"{number}.jpg").symlink_to(file)
    return top / "photos"


def rescaled_photos(given, out, long_side):
    """Class folders at another size. Enlarged photos are smooth, so a high quality keeps them from being tiny."""
    for file in sorted(given.glob("*/*")):
        with Image.open(file) as image:
            (out / file.parent.name).mkdir(parents=True, exist_ok=True)
            rescaled = ImageOps.contain(image.convert("RGB"), (long_side, long_side), Image.Resampling.BICUBIC)
            rescaled.save(out / file.parent.name / f"{file.stem}.jpg", quality=97)
    return out


def long_tailed_photos(given, counts):
    """Yield the name and bytes of JPEGs of 800 × 533 or 600 px, in class order. Each is another crop of a photo."""
    random = np.random.default_rng(0)
    photos = [np.array(Image.open(file).convert("RGB")) for file in sorted(given.glob("*/*"))]
    for number, label in enumerate(np.repeat(np.arange(len(counts)), counts)):
        photo, shape = photos[number % len(photos)], [(600, 800), (800, 600), (533, 800)][number % 3]
        top, left = random.integers(np.array(photo.shape[:2]) // 4)
        bottom, right = photo.shape[:2] - random.integers(np.array(photo.shape[:2]) // 4)
        yield f"{label}/{number}.jpg", encode_jpeg(resize(photo[top:bottom, left:right], *shape, "bicubic"), 97)
