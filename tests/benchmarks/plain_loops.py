"""Training on a GPU against a plain PyTorch loop on the same images, in wall time. Without a GPU it only rehearses.

python -m tests.benchmarks.plain_loops PHOTO_FOLDERS CIFAR_SET [KEY=VALUE...]

The plain loop has bf16, channels-last, cuDNN's autotuner, pinned memory and as many workers as longtail takes.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import RandomSampler
from torchvision.datasets import ImageFolder

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.recipe.resolve import load_recipe
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.workflow.timing import StageBench, trial_session
from tests.benchmarks import peers
from tests.benchmarks.photos import repeated_photos
from tests.benchmarks.racing import sharded

PHOTOS = 5120
SECONDS = 4


def plain_rate(images, config, classes, group):
    workers = group.workers(config)
    # An endless epoch spares the plain loop the pause in which its workers refill their queues.
    sampler = RandomSampler(images, replacement=True, num_samples=10**9)
    batches = iter(peers.data_loader(images, config.batch_size, workers, sampler))
    loop = peers.PlainLoop(config.model, config.image_size, classes, group.device, torch.bfloat16)

    def seconds_for_a_round():
        """Each worker makes whole batches, so they arrive in rounds of one from each."""
        started = time.perf_counter()
        for _ in range(max(1, workers)):
            loop.step(*next(batches))
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    for _ in range(2):  # This uses up the batches that the workers prefetched while cuDNN was tuning.
        seconds_for_a_round()
    rounds = []
    while sum(rounds) < SECONDS:
        rounds.append(seconds_for_a_round())
    return len(rounds) * max(1, workers) * config.batch_size / sum(rounds)


def compare(shard_set, images_at, preset, settings):
    group, recipe = ProcessGroup(), load_recipe("ce", shard_set.manifest, preset, settings)
    config = recipe.config
    theirs = plain_rate(images_at(config.image_size), config, len(shard_set.classes), group)
    with trial_session(recipe, shard_set, group) as session:
        bench = StageBench(session, recipe.stages[0], SECONDS)
        ours, ready = bench.end_to_end(), bench.model()
    print(f"{config.model} at {config.image_size} px and batch {config.batch_size}: {bench.speedups}")
    print(f"  {ours / theirs:.2f}× a plain loop ({ours:,.0f} against {theirs:,.0f} images/s)")
    print(f"  {ours / ready:.2f}× our step on a ready batch ({ready:,.0f} images/s)", flush=True)


def main(photos, cifar, *settings):
    cifar_set = ShardSet(cifar)
    compare(cifar_set, lambda size: peers.CifarInMemory(cifar_set.split("train")), "cifar", settings)
    with tempfile.TemporaryDirectory() as name:
        folders = repeated_photos(Path(photos), Path(name), PHOTOS)
        photo_set = sharded(folders, Path(name) / "set", short_side=0)
        # A stage this long chooses its speed-ups, as a real one does. Without the cache, both sides decode every photo.
        long_run = ("epochs=8000", "decoded_cache_gb=0", *settings)
        compare(photo_set, lambda size: ImageFolder(folders, peers.photo_transform(size, True)), "inat2018", long_run)


if __name__ == "__main__":
    main(*sys.argv[1:])
