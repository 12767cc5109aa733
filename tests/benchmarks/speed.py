"""The rows of docs/speed.md that are not about loaders. All but sharding are in CPU time on one core.

python -m tests.benchmarks.speed PHOTO_FOLDERS CIFAR_FOLDERS
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch

from longtail.data_prep.sharding.selection import long_tail_counts
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.trainer import Trainer
from longtail.trainer.plan.samplers import ClassBalanced, Pool
from longtail.trainer.plan.seeds import uniform_rows
from tests.benchmarks import peers
from tests.benchmarks.photos import repeated_photos
from tests.benchmarks.racing import race, report, sharded, some_batches

ENGINE_STEPS = 20
SHARDED_PHOTOS = 1080  # enough for the job to outlast its start


def last_stage(shard_set, folder, recipe, preset, *overrides):
    checked = load_recipe(recipe, shard_set.manifest, preset, overrides)
    session = Session(checked, shard_set, ProcessGroup(), folder, StopRequests())
    session.log.say = lambda message: None
    return Trainer(session, replace(checked.stages[-1], parent=None), None)


def engine(cifar, top):
    """The engine's own loop, with a step of the bare one before each of its steps."""
    training = last_stage(cifar, top, "ce", "cifar")
    bare = peers.PlainLoop(training.config.model, 32, len(cifar.classes), torch.device("cpu"))
    ready, marks = (torch.randn(128, 3, 32, 32).to(memory_format=torch.channels_last), torch.zeros(128).long()), []
    batches = training.batches()

    def alternating():
        for _ in range(ENGINE_STEPS + 2):
            before = time.process_time()
            bare.step(*ready)
            marks.append((before, time.process_time()))
            yield next(batches)

    training.batches = alternating
    training.run()
    rates = {
        "the engine": [128 / (later[0] - mark[1]) for mark, later in itertools.pairwise(marks[1:])],
        "a bare loop": [128 / (end - start) for start, end in marks[1:-1]],
    }
    report(rates, *rates)


def fine_tuning(photos, top):
    def steps(precision):
        settings = ("pretrained=false", "image_size=98", "batch_size=32", f"precision={precision}")
        training = last_stage(photos, top, "finetune", "photos", *settings)
        updater = training.updater
        training.network.start_training(True)
        return some_batches((updater.update(step, views) for step, views in training.batches()), 1, 32)

    contestants = {f"fine-tuning with precision={precision}": steps(precision) for precision in ("bf16", "fp32")}
    report(race(contestants, rounds=5), *contestants)


def samplers(photos, top):
    settings = ("model=cifar_resnet8", "batch_size=54", "epochs=999")
    contestants = {
        f"loading for {recipe}": some_batches(last_stage(photos, top, recipe, "inat2018", *settings).batches(), 5, 54)
        for recipe in ("class-balanced", "ce")
    }
    report(race(contestants), *contestants)


def plans():
    counts = np.array(long_tail_counts(335, 8142, 500))  # about as many images as iNaturalist has
    labels = np.repeat(np.arange(len(counts)), counts)
    theirs = torch.utils.data.WeightedRandomSampler(1 / counts[labels], len(labels))
    contestants = {
        f"a plan of {len(labels):,}": lambda: len(
            ClassBalanced().draw(Pool(labels, counts), 1, np.random.default_rng())
        ),
        "WeightedRandomSampler": lambda: len(list(theirs)),
    }
    report(race(contestants), *contestants)


def seql_noise():
    def draws():
        return len([uniform_rows(np.random.default_rng(seed), range(448, 512), 8142) for seed in range(10)])

    (rates,) = race({"noise": draws}).values()
    print(f"{1000 / statistics.median(rates):.2f} ms  SEQL's noise for the last of eight ranks, 512 × 8,142")


def sharding(photos, top):
    photos, numbers = repeated_photos(photos, top, SHARDED_PHOTOS), itertools.count()
    contestants = {
        f"sharding on {workers}": lambda w=workers: len(
            sharded(photos, top / str(next(numbers)), workers=w).split("train")
        )
        for workers in (2, 1)
    }
    report(race(contestants, rounds=3, clock=time.perf_counter), *contestants)


def main(photos, cifar):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        sharding(Path(photos), top)
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        plans()
        seql_noise()
        photo_set = sharded(photos, top / "photo-set", short_side=0)
        samplers(photo_set, top)
        fine_tuning(photo_set, top)
        engine(sharded(cifar, top / "cifar"), top)


if __name__ == "__main__":
    main(*sys.argv[1:])
