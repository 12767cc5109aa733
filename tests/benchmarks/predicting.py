"""`predict --out` against its backbone alone on ready tensors, at the same precision, in CPU time on one core.

python -m tests.benchmarks.predicting RUN PHOTO_FOLDERS [fp32|half] [IMAGES]
"""

import os
import sys
import tempfile
from itertools import count
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", LONGTAIL_FEATURE_CACHE_GB="0")

import torch

from longtail.common.machine import keep_freed_memory
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.bulk.predict_sources import ImageList, open_source
from longtail.trainer.inference.predictor import Predictor
from tests.benchmarks.photos import repeated_photos
from tests.benchmarks.racing import race, report, sharded

BATCH, ROUNDS = 32, 3


def main(run, photos, precision="half", images="128"):
    keep_freed_memory()
    predictor, images, numbers = Predictor(run, precision=precision), int(images), count()
    network, size = predictor.network, predictor.metadata.architecture.image_size
    ready, half = network.normalised(torch.randint(256, (BATCH, 3, size, size))), network.autocast

    @torch.no_grad()
    def backbone():
        with torch.autocast("cpu", half, enabled=half is not None):
            for _ in range(images // BATCH):
                network.backbone.pool(network.backbone(ready))
        return images // BATCH * BATCH

    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        files = repeated_photos(Path(photos), top, images)
        stored = sharded(files, top / "set", short_side=predictor.metadata.short_side).folder

        def predict(path):
            listed = ImageList(open_source([str(path)], None, None))
            BulkPrediction(predictor, listed).write_whole(top / f"{next(numbers)}.csv")
            return len(listed)

        rates = race({"backbone": backbone, "a set": lambda: predict(stored), "files": lambda: predict(files)}, ROUNDS)
    print(f"{network.architecture.model} at {size} px in {half or torch.float32}")
    for name in ("a set", "files"):
        report(rates, name, "backbone")


if __name__ == "__main__":
    main(*sys.argv[1:])
