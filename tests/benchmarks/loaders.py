"""The loaders' rows of docs/speed.md, in CPU time on one core. Every contestant stops at uint8.

python -m tests.benchmarks.loaders PHOTO_FOLDERS [CIFAR_FOLDERS]
"""

import os
import sys
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch
from torchvision import transforms

from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.loader import Loader
from longtail.trainer.plan.plan import Step
from tests.benchmarks import peers
from tests.benchmarks.photos import rescaled_photos
from tests.benchmarks.racing import race, report, sharded, some_batches

BATCH = 54
CIFAR_BATCH = 128
CONTRASTIVE = Augment(jitter=0.4, hue=0.1, jitter_probability=0.8, greyscale=0.2)
THREE_VIEWS = [Augment(crop="pad", autoaugment="cifar", cutout=0.5), CONTRASTIVE, CONTRASTIVE]


def shuffled(split, batch_size):
    random = np.random.default_rng(0)
    while True:
        yield from random.permutation(len(split))[: len(split) // batch_size * batch_size].reshape(-1, batch_size)


def our_training(split, size, batch_size, augments):
    loader = Loader(split, size, Preprocessing(crop_fraction=1), torch.device("cpu"))
    steps = (Step(rows, rows, 0, (0, 0, 0), number) for number, rows in enumerate(shuffled(split, batch_size)))
    return loader.views(steps, slice(None), augments)


def our_evaluation(split, resizer):
    return Loader(split, 224, Preprocessing(resizer=resizer), torch.device("cpu")).evaluation(shuffled(split, BATCH))


def installed(makers):
    for name, make in makers.items():
        try:
            yield name, make()
        except ImportError as missing:
            print(f"Left out {name}: {missing}")


def photo_loaders(photos, top, with_older_peers):
    original = sharded(photos, top / "original", short_side=0).split("train")
    small = sharded(photos, top / "small", short_side=320).split("train")
    for name, split in (("as given", original), ("at short side 320", small)):
        sides = np.maximum(split.index["height"], split.index["width"])
        print(f"{len(split)} photos {name}: {np.median(sides):.0f} px, {split.index['length'].mean() / 1000:.0f} KB")
    makers = {
        "DALI": lambda: peers.dali(photos, BATCH),
        "torchvision v2": lambda: peers.torchvision_v2(photos, BATCH),
    }
    if with_older_peers:
        makers["ImageFolder"] = lambda: peers.image_folder(photos, BATCH, normalise=False)
        makers["webdataset"] = lambda: peers.stock_webdataset(original.shards, BATCH)
    theirs = dict(installed(makers))
    ours = {
        "ours at short side 320": our_training(small, 224, BATCH, [Augment()]),
        "evaluation by torch": our_evaluation(original, "torch"),
        "evaluation by Pillow": our_evaluation(original, "pillow"),
    }
    loaders = {"ours": our_training(original, 224, BATCH, [Augment()])} | theirs | ours
    # A whole pass each time: all see the same photos, and FFCV's thread reads nothing ahead while others are timed.
    contestants = {name: some_batches(batches, len(original) // BATCH, BATCH) for name, batches in loaders.items()}
    if with_older_peers and find_spec("ffcv"):
        beton = sharded(original.folder, top / "beton", storage="ffcv").split("train").shards[0]
        theirs["FFCV"] = ffcv = peers.stock_ffcv(beton, BATCH)
        contestants["FFCV"] = lambda: BATCH * sum(1 for _ in ffcv)
    rates = race(contestants)
    for name in theirs:
        report(rates, "ours", name)
    for name in ours:
        report(rates, name, "ours")


def cifar_loaders(split):
    for name, augments, transform in (
        ("CIFAR", [Augment(crop="pad")], peers.cifar_transform(transforms.PILToTensor())),
        ("three views of CIFAR", THREE_VIEWS, peers.three_cifar_views()),
    ):
        theirs = peers.endless(peers.data_loader(peers.CifarInMemory(split, transform), CIFAR_BATCH, 0))
        loaders = {name: our_training(split, 32, CIFAR_BATCH, augments), "torchvision's": theirs}
        count = 24 // len(augments) ** 2
        report(race({name: some_batches(batches, count, CIFAR_BATCH) for name, batches in loaders.items()}), *loaders)


def main(photos, cifar=None):
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        photo_loaders(Path(photos), top / "given", with_older_peers=True)
        photo_loaders(rescaled_photos(Path(photos), top / "photos", 800), top / "large", with_older_peers=False)
        if cifar:
            cifar_loaders(sharded(cifar, top / "cifar").split("train"))


if __name__ == "__main__":
    main(*sys.argv[1:])
