"""How many CPUs keep a GPU supplied with decoded images. docs/speed.md has the measurements."""

import hashlib
import io
import math

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from longtail.common.errors import UserError
from longtail.data_prep.manifest import Manifest
from longtail.data_prep.remote import Store, without_secrets
from longtail.trainer.load.loader import MAX_WORKERS
from longtail.trainer.model.backbones import inspect_backbone
from longtail.trainer.settings.schema import Config

# One core's time for an image: decoding each stored pixel, and resizing to each pixel of the crop.
SECONDS_PER_STORED_PIXEL = 5.0e-9
SECONDS_PER_CROP_PIXEL = 4.2e-9
# Assumed: an H100 trains ResNet-50 at 224 pixels, whose forward pass is 8.2 GFLOPs, at 3,000 images a second.
FORWARD_FLOPS_PER_SECOND = 8.2e9 * 3000
FASTEST_IMAGES_PER_SECOND = 10_000  # small networks are bound by memory and kernel launches
HEADROOM = 1.25
CPUS_BESIDE_WORKERS = 2  # the training process, and its threads for copies and communication
FEWEST_CPUS = 4


def mean_pixels(data: str, manifest: Manifest) -> float:
    """The mean area of the training images as they are stored. Of a remote set, only one index is fetched."""
    file, content = manifest.splits["train"].index, io.BytesIO()
    Store(data).append(file.name, content, file.bytes)
    if hashlib.sha256(content.getbuffer()).hexdigest() != file.sha256:
        raise UserError(f"{file.name} in {without_secrets(data)} is damaged: it does not match its checksum.")
    content.seek(0)
    index = np.load(content)
    return float(np.mean(index["height"].astype(np.float64) * index["width"]))


def cpus_per_gpu(config: Config, stored_pixels: float) -> int:
    """For a recipe's backbone and image size, on images with an area of `stored_pixels`."""
    if config.workers is not None:
        return config.workers + CPUS_BESIDE_WORKERS
    gpu_rate = min(FASTEST_IMAGES_PER_SECOND, FORWARD_FLOPS_PER_SECOND / max(1, _forward_flops(config)))
    seconds = SECONDS_PER_STORED_PIXEL * stored_pixels + SECONDS_PER_CROP_PIXEL * config.image_size**2
    return max(FEWEST_CPUS, min(MAX_WORKERS, math.ceil(HEADROOM * gpu_rate * seconds)) + CPUS_BESIDE_WORKERS)


def _forward_flops(config: Config) -> int:
    backbone = inspect_backbone(config).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(1, 3, config.image_size, config.image_size))
    return counter.get_total_flops()
