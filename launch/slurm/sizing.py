"""Estimating how many CPUs keep a GPU supplied with decoded images. docs/speed.md has the measurements."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from longtail.common.terminal import say
from longtail.data_prep.dataset.manifest import Manifest
from longtail.launch.slurm.nodes import cpus_beside_each_gpu
from longtail.launch.slurm.resources import Resources
from longtail.trainer.config.settings.schema import Config
from longtail.trainer.data.loader import MAX_WORKERS
from longtail.trainer.model.backbones import inspect_backbone

# A core's time to load one image is a cost per encoded byte (decoding) plus a cost per output pixel (resizing).
SECONDS_PER_STORED_BYTE = 9.5e-9
SECONDS_PER_CROP_PIXEL = 0.3e-3 / 224**2
# The assumed GPU speed: an H100 trains ResNet-50 (8.2 GFLOPs per forward pass at 224 pixels) at 3,000 images/s.
FORWARD_FLOPS_PER_SECOND = 8.2e9 * 3000
FASTEST_IMAGES_PER_SECOND = 10_000  # Small networks are limited by memory bandwidth and kernel launches.
HEADROOM = 1.25
# The CPUs needed besides the loader workers, for the training process and its copy and communication threads.
CPUS_BESIDE_WORKERS = 2
FEWEST_CPUS = 4


def with_cpus(resources: Resources, configs: Sequence[Config], manifest: Manifest) -> Resources:
    """Add enough CPUs to `resources` for the most demanding of `configs`, unless the user gave a number."""
    if resources.cpus_per_node or not resources.gpus_per_node:
        return resources
    distinct = {(config.model, config.image_size, config.workers): config for config in configs}
    cpus = wanted = max(cpus_per_gpu(config, image_bytes(manifest)) for config in distinct.values())
    if (share := cpus_beside_each_gpu(resources)) and share < wanted:
        cpus = share
        say(
            f"The nodes have {share} CPUs for each GPU, and a fast GPU could use {wanted} on this set. "
            "If `longtail bench` finds decoding the limit, shard with a smaller --short-side."
        )
    say(f"Asking for {cpus} CPUs for each GPU. --cpus-per-node sets another number.")
    return replace(resources, cpus_per_node=cpus * resources.gpus_per_node)


def image_bytes(manifest: Manifest) -> float:
    """Return the mean size of a stored training image."""
    train = manifest.splits["train"]
    return sum(shard.bytes for shard in train.shards) / train.images


def cpus_per_gpu(config: Config, image_bytes: float) -> int:
    """Return the CPUs that one GPU needs, for images whose mean stored size is `image_bytes`."""
    if config.workers is not None:
        return config.workers + CPUS_BESIDE_WORKERS
    gpu_rate = assumed_images_per_second(config)
    seconds = SECONDS_PER_STORED_BYTE * image_bytes + SECONDS_PER_CROP_PIXEL * config.image_size**2
    return max(FEWEST_CPUS, min(MAX_WORKERS, math.ceil(HEADROOM * gpu_rate * seconds)) + CPUS_BESIDE_WORKERS)


def assumed_images_per_second(config: Config) -> float:
    """Return the assumed training throughput of the run's backbone on one H100."""
    return min(FASTEST_IMAGES_PER_SECOND, FORWARD_FLOPS_PER_SECOND / max(1, _forward_flops(config)))


def _forward_flops(config: Config) -> int:
    backbone = inspect_backbone(config).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, 3, config.image_size, config.image_size))
    return counter.get_total_flops()
