"""Where the host's CPU time goes in the main job, from iNaturalist's archive to the report.

python -m tests.benchmarks.whole_job PHOTO_FOLDERS INATURALIST_TRAIN_COUNTS.csv WORK photos|classes

`photos` has 800 px photos for every 200th class, and shows what each image costs. `classes` has 8 px images, a tenth
as many as iNaturalist but of all its classes and with its whole `val`, and shows what each epoch and each run costs.
The network is tiny, since a GPU would run it. The profiles are also written to WORK.
"""

import cProfile
import pstats
import sys
import time
from pathlib import Path

import numpy as np

import longtail
from tests.benchmarks.photos import long_tailed_photos
from tests.benchmarks.scale import make_inat, train_counts

SETTINGS = {
    "photos": ("model=timm/test_resnet", "pretrained=false", "batch_size=64", "epoch_images=256", "decoded_cache_gb=2"),
    "classes": ("model=cifar_resnet8", "image_size=8", "epoch_images=1024", "stages.cam.action.cap=3"),
}
LINES_SHOWN = 45


def profiled(work, file):
    profile = cProfile.Profile(time.process_time)
    profile.runcall(work)
    profile.dump_stats(file)
    pstats.Stats(profile).sort_stats("cumulative").print_stats("longtail", LINES_SHOWN)


def main(given, counts_file, work, kind):
    counts, top = np.sort(train_counts(Path(counts_file))), Path(work, kind)
    if not (root := top / "archives").exists():
        root.mkdir(parents=True)
        if kind == "photos":
            counts = counts[100::200]
            make_inat(root, counts, (data for _, data in long_tailed_photos(Path(given), [*counts, 3 * len(counts)])))
        else:
            make_inat(root, (counts // 10).clip(min=2))
    data = top / "set"
    profiled(lambda: longtail.shard("inat2018", root=root, short_side=320, workers=1, out=data), top / "shard.prof")
    settings = (*SETTINGS[kind], "epochs=2")
    profiled(lambda: longtail.train("bag-of-tricks", *settings, data=data, out=top / "run"), top / "train.prof")


if __name__ == "__main__":
    main(*sys.argv[1:])
