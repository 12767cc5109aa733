"""The CPU rows of docs/speed.md: ours beside its peers, on one core, interleaved, as medians of ratios.

python -m tests.benchmarks.speed PHOTO_FOLDERS CIFAR_FOLDERS
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import numpy as np
import torch

from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sharding.selection import long_tail_counts
from longtail.data_prep.sources.detect import read_source
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.engine.session import Session
from longtail.trainer.engine.training import Training
from longtail.trainer.plan.plan import Plan
from longtail.trainer.plan.samplers import ClassBalanced, Pool
from longtail.trainer.recipe.resolve import load_recipe
from tests.benchmarks import peers
from tests.benchmarks.photos import repeated_photos

ROUNDS = 11
BATCH = 64
SHARDED_PHOTOS = 1080  # enough for the job to outlast its start


def race(contestants, rounds=ROUNDS):
    """Each contestant does some work and returns how many images that was. Gives images per second, by round."""
    rates = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name, work in list(contestants.items())[:: 1 if number % 2 else -1]:
            started = time.perf_counter()
            images = work()
            rates[name].append(images / (time.perf_counter() - started))
    return {name: measured[1:] for name, measured in rates.items()}  # the first round warms up


def report(rates, ours, theirs):
    ratios = sorted(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))
    speeds = " against ".join(f"{name} ({statistics.median(rates[name]):,.0f}/s)" for name in (ours, theirs))
    print(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})  {speeds}", flush=True)


def some_batches(batches, count, size):
    return lambda: size * sum(1 for _ in itertools.islice(batches, count))


def sharded(source, out, **options):
    build_set(read_source(str(source), None, out), out, ShardOptions(holdout=0, **options))
    return ShardSet(out)


def session_of(shard_set, folder, recipe, preset, *overrides):
    session = Session(
        load_recipe(recipe, shard_set.manifest, preset, overrides), shard_set, ProcessGroup(), folder, StopRequests()
    )
    session.log.say = lambda message: None
    return session


def our_batches(session):
    stage = session.recipe.stages[0]
    steps = Plan(stage, session.pool(), 0, session.config.batch_size).steps()
    return session.loader("train").training(steps, slice(None), stage.augment)


def photo_loaders(photos, top):
    original, small = sharded(photos, top / "original", short_side=0), sharded(photos, top / "small", short_side=320)
    beton = sharded(original.folder, top / "beton", storage="ffcv")
    count = min(4, len(original.split("train")) // BATCH)

    def ours(shard_set, recipe="ce"):
        return our_batches(session_of(shard_set, top, recipe, "inat2018", f"batch_size={BATCH}", "epochs=9999"))

    loaders = {
        "ours": ours(original),
        "ours at short side 320": ours(small),
        "ImageFolder": peers.image_folder(photos, BATCH),
        "webdataset": peers.stock_webdataset(original.split("train").shards, BATCH),
    }
    contestants = {name: some_batches(batches, count, BATCH) for name, batches in loaders.items()}
    # A whole pass each time, so that FFCV's thread reads nothing ahead while the others are timed.
    ffcv = peers.stock_ffcv(beton.split("train").shards[0], BATCH)
    rates = race(contestants | {"FFCV": lambda: BATCH * sum(1 for _ in ffcv)})
    for pair in [
        ("ours", "ImageFolder"),
        ("ours at short side 320", "ImageFolder"),
        ("ours", "FFCV"),
        ("ours", "webdataset"),
    ]:
        report(rates, *pair)
    samplers = {"class-balanced": ours(original, "class-balanced"), "instance": ours(original)}
    report(race({name: some_batches(batches, 3 * count, BATCH) for name, batches in samplers.items()}), *samplers)


def cifar_loaders_and_engine(cifar, top):
    shard_set = sharded(cifar, top / "cifar")
    session = session_of(shard_set, top, "ce", "cifar")
    normalised = session.starting_network(session.recipe.stages[0]).normalised
    loaders = {
        "our CIFAR batches, normalised": (normalised(images) for _, images in our_batches(session)),
        "torchvision's": peers.endless(peers.data_loader(peers.CifarInMemory(shard_set.split("train")), 128, 0)),
    }
    report(race({name: some_batches(batches, 30, 128) for name, batches in loaders.items()}), *loaders)

    # The engine's own loop, with a step of the bare one after each of its steps.
    training = Training(session, session.recipe.stages[0], None)
    bare = peers.PlainLoop(session.config.model, 32, len(session.counts), torch.device("cpu"))
    ready, marks = (torch.randn(128, 3, 32, 32).to(memory_format=torch.channels_last), torch.zeros(128).long()), []
    batches = training.batches()

    def alternating():
        for _ in range(42):
            before = time.perf_counter()
            bare.step(*ready)
            marks.append((before, time.perf_counter()))
            yield next(batches)

    training.batches = alternating
    training.run()
    engine = [128 / (later[0] - mark[1]) for mark, later in itertools.pairwise(marks[1:])]
    report(
        {"the engine": engine, "a bare loop": [128 / (end - start) for start, end in marks[1:-1]]},
        "the engine",
        "a bare loop",
    )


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


def sharding(photos, top):
    photos, numbers = repeated_photos(photos, top, SHARDED_PHOTOS), itertools.count()
    contestants = {
        f"sharding on {workers}": lambda w=workers: len(
            sharded(photos, top / str(next(numbers)), workers=w).split("train")
        )
        for workers in (2, 1)
    }
    report(race(contestants), *contestants)


def main(photos, cifar):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        sharding(Path(photos), top)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        plans()
        photo_loaders(Path(photos), top)
        cifar_loaders_and_engine(Path(cifar), top)


if __name__ == "__main__":
    main(*sys.argv[1:])
