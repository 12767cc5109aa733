"""Running a frozen network on batches of pixels. All code that needs cached backbone features calls `extract`."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.common.files import digest
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.config.settings.user_code import is_user_code
from longtail.trainer.evaluation.feature_store import FeatureStore
from longtail.trainer.model.checksums import tensors_checksum
from longtail.trainer.model.network import Network, exact_float32

CACHE_VERSION = 1  # This is part of every cache key. Increase it when the centre crop's pixels change.
CPU_BATCH_SIZE = 32


class PixelSource(NamedTuple):
    """The images that `extract` computes features for.

    Attributes:
        contents: The hash of each image's pixels.
        load: Takes the indices of the images that are not cached, and yields (indices, pixels) batches.
        batch_size: The largest number of images in such a batch.
    """

    contents: np.ndarray
    load: Callable[[np.ndarray], Generator[tuple[np.ndarray, Tensor]]]
    batch_size: int


def extract(network: Network, images: PixelSource, store: FeatureStore) -> Generator[tuple[np.ndarray, Tensor]]:
    """Yield batches of (indices into `images`, features). Cached features come first; new ones are then cached.

    Floating-point rounding depends on the batch size. Every batch is therefore padded to the same size, so that an
    image's features do not depend on how many other images were already cached.
    """
    is_missing = np.ones(len(images.contents), bool)
    for positions, features in store.read(images.contents):
        is_missing[positions] = False
        yield positions, features
    with closing(images.load(np.flatnonzero(is_missing))) as batches:
        for positions, pixels in batches:
            features = run_network(network, network.features, pixels, pad_to=images.batch_size)
            store.add(images.contents[positions], features)
            yield positions, features


@torch.no_grad()
def run_network(network: Network, forward: Callable[[Tensor], Tensor], inputs: Tensor, pad_to: int = 0) -> Tensor:
    """Return `forward(inputs)`, where `forward` runs `network` and returns one row for each input.

    The batch is first padded with zeros to `pad_to` rows. If it does not fit in a GPU's memory, it is run in halves.
    """
    count = len(inputs)
    padded = torch.cat([inputs, inputs.new_zeros(pad_to - count, *inputs.shape[1:])]) if pad_to > count else inputs
    try:
        # A ViT's pooled features are a view into the tensor of all its tokens. Cloning lets that tensor be freed.
        return _forward_without_overflow(network, forward, padded)[:count].clone()
    except torch.OutOfMemoryError:
        if len(padded) == 1:
            raise
    half = (len(padded) + 1) // 2
    return torch.cat([run_network(network, forward, part, half) for part in inputs.split(half)])


def _forward_without_overflow(network: Network, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return `forward(inputs)`, recomputing in float32 any rows that overflowed in float16."""
    results = forward(inputs)
    if network.autocast != torch.float16 or results.isfinite().all():
        return results
    with exact_float32(network):
        return results.where(results.isfinite().all(1, keepdim=True), forward(inputs))


def cache_key(network: Network, size: int, preprocessing: Preprocessing) -> str:
    """Return a hash of everything, other than the image itself, that affects an image's features."""
    backbone = tensors_checksum(network.backbone.state_dict())
    architecture = network.architecture.model_dump(mode="json", exclude={"head", "outputs"})
    view = size, preprocessing.model_dump(mode="json", exclude={"five_crops"})
    device = network.gain.device.type
    has_tf32 = device == "cuda" and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    precision = str(network.autocast or network.gain.dtype), has_tf32
    return digest([CACHE_VERSION, _library_versions(), backbone, architecture, view, device, precision])


def is_cacheable(network: Network) -> bool:
    """Return whether the network's features may be cached on disk.

    They may not if it contains user code, since that code can change while the weights stay the same.
    """
    return not (is_user_code(network.architecture.model) or is_user_code(network.architecture.network["name"]))


@cache
def _library_versions() -> list[str]:
    return [version(name) for name in ("torch", "timm")]
