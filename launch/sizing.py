"""How many CPUs keep a GPU supplied with decoded images. docs/speed.md has the measurements."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from longtail.trainer.load.loader import MAX_WORKERS
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.settings.schema import Config

# One core's time for an image: decoding each stored byte, and resizing to each pixel of the crop.
SECONDS_PER_STORED_BYTE = 9.5e-9
SECONDS_PER_CROP_PIXEL = 0.3e-3 / 224**2
# Assumed: an H100 trains ResNet-50 at 224 pixels, whose forward pass is 8.2 GFLOPs, at 3,000 images a second.
FORWARD_FLOPS_PER_SECOND = 8.2e9 * 3000
FASTEST_IMAGES_PER_SECOND = 10_000  # small networks are bound by memory and kernel launches
HEADROOM = 1.25
CPUS_BESIDE_WORKERS = 2  # the training process, and its threads for copies and communication
FEWEST_CPUS = 4


def cpus_per_gpu(config: Config, image_bytes: float) -> int:
    """For a recipe's backbone and image size, on images that are stored in `image_bytes` on average."""
    if config.workers is not None:
        return config.workers + CPUS_BESIDE_WORKERS
    gpu_rate = min(FASTEST_IMAGES_PER_SECOND, FORWARD_FLOPS_PER_SECOND / max(1, _forward_flops(config)))
    seconds = SECONDS_PER_STORED_BYTE * image_bytes + SECONDS_PER_CROP_PIXEL * config.image_size**2
    return max(FEWEST_CPUS, min(MAX_WORKERS, math.ceil(HEADROOM * gpu_rate * seconds)) + CPUS_BESIDE_WORKERS)


def _forward_flops(config: Config) -> int:
    backbone = inspect_backbone(config).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, 3, config.image_size, config.image_size))
    return counter.get_total_flops()
