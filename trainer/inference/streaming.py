"""Running a network over a stream of decoded images, one batch at a time."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.common.machine import usable_cores
from longtail.common.prefetch import prefetch_map
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.data_prep.dataset.manifest import Reject
from longtail.data_prep.images.circumstances import UNKNOWN_CIRCUMSTANCES, Circumstances
from longtail.trainer.data.decoding import FIVE_CROPS
from longtail.trainer.data.transfer import to_device
from longtail.trainer.evaluation.extractor import (
    CPU_BATCH_SIZE,
    PixelSource,
    cache_key,
    extract,
    is_cacheable,
    run_network,
)
from longtail.trainer.evaluation.feature_store import FeatureStore, size_limit
from longtail.trainer.evaluation.ood import Familiarity
from longtail.trainer.inference.inputs import Input
from longtail.trainer.model.network import Network, exact_float32

GPU_BATCH_PIXELS = 256 * 224**2
LARGEST_GPU_BATCH = 1024
CACHED_BATCHES_AT_ONCE = 4
PREFETCHED_BATCHES = 3
_precision_lock = threading.Lock()  # `exact_float32` changes flags that all threads share.


class Decoded(NamedTuple):
    name: str
    view: np.ndarray  # The preprocessed image, as uint8 of size × size × 3, or a stack of five such crops.
    content: int = 0  # The hash of the image's pixels, as stored in a shard set's index.
    signature: bytes = b""  # The image's perceptual hash, computed only on request.
    image_id: int = 0  # The hash of the image's file, computed only on request.
    # The image's place, date and site. Read only with `--context`.
    circumstances: Circumstances = UNKNOWN_CIRCUMSTANCES


class Outputs(NamedTuple):
    """A model's outputs for one batch. The tensors are on its device, and have a row for each of `images`."""

    images: list[Decoded]
    features: Tensor  # These are the features of the centre crop.
    logits: Tensor  # The raw logits, averaged over any crops, before the temperature and prior are applied.
    unfamiliar: Tensor | None
    rejects: dict[int, Reject]  # The images that could not be read, keyed by their position in the batch.

    @property
    def names(self) -> list[str]:
        return [image.name for image in self.images]


def decode_in_threads(
    decode: Callable[[Input], Decoded | Reject], inputs: Iterable[Input], batch_size: int, prefetch: bool
) -> Generator[Decoded | Reject]:
    """Yield the decoded images in order. Without `prefetch`, `inputs` is read only one batch at a time, on demand."""
    if prefetch:
        yield from prefetch_map(decode, inputs, usable_cores(), ahead=PREFETCHED_BATCHES * batch_size)
        return
    remaining = iter(inputs)
    while batch := list(prefetch_map(decode, islice(remaining, batch_size), usable_cores(), ahead=batch_size)):
        yield from batch


def batch_size_for(network: Network) -> int:
    if network.gain.device.type != "cuda":
        return CPU_BATCH_SIZE
    architecture = network.architecture
    pixels = architecture.image_size**2 * (FIVE_CROPS if architecture.preprocessing.five_crops else 1)
    return min(max(GPU_BATCH_PIXELS // pixels // 8 * 8, 8), LARGEST_GPU_BATCH)


@contextmanager
def feature_store_for(network: Network) -> Iterator[FeatureStore | None]:
    """Open the network's on-disk feature cache, or yield None if its logits cannot be computed from cached features.

    This command may write at most half of the cache's size, so that it does not evict all training runs' features.
    """
    size, preprocessing = network.architecture.image_size, network.architecture.preprocessing
    if preprocessing.five_crops or network.head.reads_map or not is_cacheable(network):
        yield None
        return
    with _inference_precision(network):
        key = cache_key(network, size, preprocessing)
    with FeatureStore(key, write_budget=size_limit() / 2) as store:
        yield store
    if store.hits:
        say(f"The features of {counted(store.hits, 'image')} came from the cache.")


def stream_outputs(
    network: Network, images: Iterable[Decoded | Reject], familiarity: Familiarity | None, store: FeatureStore | None
) -> Iterator[Outputs]:
    """Group the images into batches, and yield each batch's outputs.

    On a CPU, images with cached features cost almost nothing, so they do not count towards the batch size.
    """
    size = batch_size_for(network)
    longest = size * CACHED_BATCHES_AT_ONCE if network.gain.is_cpu else size
    batch: list[Decoded | Reject] = []
    cached = 0
    for image in images:
        batch.append(image)
        if store and isinstance(image, Decoded) and image.content in store:
            cached += 1
        if len(batch) - cached >= size or len(batch) >= longest:
            yield batch_outputs(network, batch, familiarity, store)
            batch, cached = [], 0
    if batch:
        yield batch_outputs(network, batch, familiarity, store)


@torch.no_grad()
def batch_outputs(
    network: Network,
    batch: list[Decoded | Reject],
    familiarity: Familiarity | None = None,
    store: FeatureStore | None = None,
) -> Outputs:
    images = [image for image in batch if isinstance(image, Decoded)]
    rejects = {at: image for at, image in enumerate(batch) if isinstance(image, Reject)}
    device, size = network.gain.device, batch_size_for(network)
    widths = [network.backbone.width, network.architecture.outputs]
    features, logits = (torch.empty(len(images), width, device=device) for width in widths)
    if not images:
        return Outputs([], features, logits, features.sum(1).bool() if familiarity else None, rejects)
    views = to_device(np.stack([image.view for image in images]), device)
    crops = views.reshape(len(images), -1, *views.shape[-3:]).permute(0, 1, 4, 2, 3)

    def load(missing: np.ndarray) -> Generator[tuple[np.ndarray, Tensor]]:
        for start in range(0, len(missing), size):
            yield missing[start : start + size], crops[to_device(missing[start : start + size], device), 0]

    def features_and_logits(crops: Tensor) -> Tensor:
        output = network(crops.flatten(0, 1))
        features, logits = (values.unflatten(0, crops.shape[:2]) for values in (output.features, output.logits))
        return torch.cat([features[:, 0], logits.mean(1)], dim=1)

    with _inference_precision(network):
        if store:
            contents = np.array([image.content for image in images], np.uint64)
            for positions, values in extract(network, PixelSource(contents, load, size), store):
                features[to_device(positions, device)] = to_device(values, device)
            with exact_float32(network):
                logits = network(features).logits
        else:
            # In half precision, rounding varies enough with the batch size to change a prediction, so pad to a fixed
            # size. Float32 does not need that, and padding would slow down a caller with a single image.
            pad_to = size if network.autocast else 0
            features, logits = run_network(network, features_and_logits, crops, pad_to).split(widths, dim=1)
    # The pixel statistics are faster to compute when each colour channel is contiguous.
    unfamiliar = familiarity(features, crops[:, 0].contiguous()) if familiarity else None
    return Outputs(images, features, logits, unfamiliar, rejects)


@contextmanager
def _inference_precision(network: Network) -> Iterator[None]:
    """Use the network's half precision if it has one, and otherwise float32 without TF32."""
    with _precision_lock, nullcontext() if network.autocast else exact_float32(network):
        yield
