import itertools

import numpy as np
from PIL import Image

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
