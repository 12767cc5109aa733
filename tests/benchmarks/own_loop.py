"""`longtail.data_loader` beside the loading of `train` and torchvision's `ImageFolder`, in CPU time on one core.

Every contestant decodes each photo anew, and ends with normalised float32 images.

python -m tests.benchmarks.own_loop PHOTO_FOLDERS
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import longtail
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.model.normalising import gain_and_shift, normalised
from tests.benchmarks import peers
from tests.benchmarks.loaders import BATCH, our_training
from tests.benchmarks.racing import race, report, sharded, some_batches


def main(photos):
    with tempfile.TemporaryDirectory() as name:
        data, statistics = sharded(photos, Path(name) / "set", short_side=0), gain_and_shift(Preprocessing())
        in_train = our_training(data.split("train"), 224, BATCH, [Augment()])
        loader = longtail.data_loader(data, BATCH, decoded_cache_gb=0)
        loaders = {
            "data_loader": peers.endless(loader),
            "train": (normalised(images, *statistics) for _, (images,) in in_train),
            "ImageFolder": peers.image_folder(photos, BATCH),
        }
        rates = race({name: some_batches(batches, len(loader), BATCH) for name, batches in loaders.items()})
    report(rates, "data_loader", "train")
    report(rates, "data_loader", "ImageFolder")


if __name__ == "__main__":
    main(*sys.argv[1:])
