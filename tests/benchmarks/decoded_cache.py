"""The decoded cache against DALI's CPU pipeline, in CPU time on one core.

python -m tests.benchmarks.decoded_cache PHOTO_FOLDERS INATURALIST_TRAIN_COUNTS.csv

The photos are repeated to give a set with every hundredth of iNaturalist's classes, in order of size. Each repeat has
its own place in the cache, which is far larger than the processor's caches.
"""

import csv
import itertools
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch

from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.decoded_cache import DecodedCache
from longtail.trainer.data.loader import Loader
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.samplers import ClassBalanced, Pool
from tests.benchmarks import peers
from tests.benchmarks.racing import race, report, sharded, some_batches

BATCH = 54
BATCHES_PER_ROUND = 10


def long_tailed(split, counts, seed):
    index = split.index[np.random.default_rng(seed).integers(len(split), size=counts.sum())]
    index["label"] = np.repeat(np.arange(len(counts)), counts)
    return ImageStore(split.shards, index)


def class_balanced_batches(store, counts, share_cached):
    decoded_bytes = 3 * int((store.index["height"].astype(int) * store.index["width"]).sum())
    cache = DecodedCache(int(share_cached * (decoded_bytes + 8 * len(store))))
    loader, pool = Loader(store, 224, Preprocessing(), torch.device("cpu"), cache=cache), Pool(store.labels, counts)

    def batches(orders):
        rows = (order[at : at + BATCH] for order in orders for at in range(0, len(order) - BATCH + 1, BATCH))
        steps = (Step(some, some, 0, (0, 0, 0), number) for number, some in enumerate(rows))
        return loader.views(steps, slice(None), [Augment()])

    # Fill the cache first. Classes are in order of size, so the cached images are at the front.
    for _ in batches([np.resize(np.arange(len(store)), int(1.1 * share_cached * len(store)))]):
        pass
    return batches(ClassBalanced().draw(pool, 1, np.random.default_rng(epoch)) for epoch in itertools.count())


def main(photos, counts_file):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with Path(counts_file).open() as file:
        counts = np.sort([int(row["train_count"]) for row in csv.DictReader(file)])[50::100]
    with tempfile.TemporaryDirectory() as top:
        split = sharded(photos, Path(top, "set"), short_side=0).split("train")
        shares = {"all cached": 1, "a quarter cached": 0.25, "not cached": 0}
        loaders = {
            name: class_balanced_batches(long_tailed(split, counts, seed), counts, share)
            for seed, (name, share) in enumerate(shares.items())
        }
        loaders["DALI"] = peers.dali(photos, BATCH)
        os.sync()  # Otherwise the kernel writes the new cache files to disk during the race.
        rates = race({name: some_batches(batches, BATCHES_PER_ROUND, BATCH) for name, batches in loaders.items()})
        print(f"{counts.sum():,} images of {len(counts)} classes")
        for name in shares:
            report(rates, name, "DALI")


if __name__ == "__main__":
    main(*sys.argv[1:])
