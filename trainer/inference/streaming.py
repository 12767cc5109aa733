"""Any number of images through a network, a batch at a time, with the decoding done beside it."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.common.machine import usable_cores
from longtail.common.prefetch import batched, drawn_ahead
from longtail.data_prep.dataset.manifest import Reject
from longtail.trainer.data.decoding import FIVE_CROPS
from longtail.trainer.data.transfer import to_device
from longtail.trainer.evaluation.feature_stream import FeatureStream
from longtail.trainer.evaluation.features import CPU_BATCH_SIZE, filled
from longtail.trainer.evaluation.ood import Familiarity
from longtail.trainer.inference.inputs import Input
from longtail.trainer.model.network import Network, exact_float32

GPU_BATCH_PIXELS = 256 * 224**2
LARGEST_GPU_BATCH = 1024
CACHED_BATCHES_AT_ONCE = 4
Forward = Callable[[Tensor], tuple[Tensor, ...]]  # from pixels to results, of which the features are the last
_one_at_a_time = threading.Lock()  # `exact_float32` sets flags of the whole process


class Decoded(NamedTuple):
    name: str
    view: np.ndarray  # size × size × 3 bytes, or five of those
    content: int = 0  # the hash of its pixels, as in a set's index
    signature: bytes = b""  # if it was asked for


class Outputs(NamedTuple):
    """What a model makes of one batch. The tensors are on its device, with a row for each of `images`."""

    images: list[Decoded]
    features: Tensor  # of the central crop
    logits: Tensor  # before the `Readout`, and averaged over any crops
    unfamiliar: Tensor | None
    rejects: dict[int, Reject]  # the unreadable images, by their place in the batch

    @property
    def names(self) -> list[str]:
        return [image.name for image in self.images]


def decoded_in_threads(
    decode: Callable[[Input], Decoded | Reject], inputs: Iterable[Input], batch_size: int, batches_ahead: int
) -> Generator[Decoded | Reject]:
    """In order. Each image is begun as soon as it arrives."""
    pool = ThreadPoolExecutor(usable_cores())
    begun = batched((pool.submit(decode, image) for image in inputs), batch_size)
    try:
        for batch in drawn_ahead(begun, batches_ahead):
            yield from (image.result() for image in batch)
    finally:
        pool.shutdown(cancel_futures=True)


class BatchRunner:
    """A network in evaluation, in float32 or under its `autocast`. On a GPU it returns before the work is done."""

    def __init__(self, network: Network, familiarity: Familiarity | None, device: torch.device) -> None:
        self.network, self.familiarity, self.device = network, familiarity, device
        architecture = network.architecture
        pixels = architecture.image_size**2 * (FIVE_CROPS if architecture.preprocessing.five_crops else 1)
        on_gpu = min(max(GPU_BATCH_PIXELS // pixels // 8 * 8, 8), LARGEST_GPU_BATCH)
        self.batch_size = on_gpu if device.type == "cuda" else CPU_BATCH_SIZE

    def stream(self, images: Iterable[Decoded | Reject], cache: FeatureStream | None = None) -> Iterator[Outputs]:
        """On a CPU, images whose features are in the `cache` come on top of a batch of others."""
        longest = self.batch_size * (CACHED_BATCHES_AT_ONCE if self.device.type == "cpu" else 1)
        batch: list[Decoded | Reject] = []
        known: dict[int, Tensor] = {}
        for image in images:
            if cache and isinstance(image, Decoded) and (features := cache.get(image.content)) is not None:
                known[len(batch)] = features
            batch.append(image)
            if len(batch) - len(known) >= self.batch_size or len(batch) >= longest:
                yield self.outputs(batch, known, cache)
                batch, known = [], {}
        if batch:
            yield self.outputs(batch, known, cache)

    @property
    def can_use_cache(self) -> bool:
        return not self.network.architecture.preprocessing.five_crops and not self.network.head.reads_map

    @torch.no_grad()
    def outputs(
        self, batch: list[Decoded | Reject], known: dict[int, Tensor] | None = None, cache: FeatureStream | None = None
    ) -> Outputs:
        """`known` has the backbone's features for some places in the batch."""
        images = {at: image for at, image in enumerate(batch) if isinstance(image, Decoded)}
        rejects = {at: image for at, image in enumerate(batch) if isinstance(image, Reject)}
        if not images:
            widths = self.network.backbone.width, self.network.architecture.outputs
            features, logits = (torch.empty(0, width, device=self.device) for width in widths)
            return Outputs([], features, logits, features.sum(1).bool() if self.familiarity else None, rejects)
        views = to_device(np.stack([image.view for image in images.values()]), self.device)
        crops = views.reshape(len(images), -1, *views.shape[-3:]).permute(0, 1, 4, 2, 3)
        if cache is None:
            logits, features = self._run(self._through_network, crops)
        else:
            keeps = cache.keeps and len(batch) >= self.batch_size
            inputs = self._features(images, crops[:, 0], known or {}, cache if keeps else None)
            with _one_at_a_time, exact_float32(self.network):
                logits, features, *_ = self.network(inputs)
        # Statistics of pixels are quicker to take from whole planes.
        unfamiliar = self.familiarity(features, crops[:, 0].contiguous()) if self.familiarity else None
        return Outputs(list(images.values()), features, logits, unfamiliar, rejects)

    def _features(
        self, images: dict[int, Decoded], pixels: Tensor, known: dict[int, Tensor], keeper: FeatureStream | None
    ) -> Tensor:
        """The backbone's, for each of `images`. Those that are not `known` go to the `keeper`."""
        features = torch.empty(len(images), self.network.backbone.width, device=self.device)
        is_known = np.array([at in known for at in images])
        found, missing = (to_device(np.flatnonzero(mask), self.device) for mask in (is_known, ~is_known))
        if known:
            features[found] = to_device(torch.stack(list(known.values())), self.device)
        if len(missing):
            pixels = pixels[missing] if known else pixels
            whole = filled(pixels, self.batch_size) if keeper else pixels  # so that the bits are a run's own
            computed = self._run(lambda some: (self.network.features(some),), whole)[0][: len(missing)]
            features[missing] = computed
            if keeper:
                keeper.add([image.content for at, image in images.items() if at not in known], computed)
        return features

    def _through_network(self, crops: Tensor) -> tuple[Tensor, ...]:
        """From images × crops × 3 × size × size to the logits, averaged over the crops, and the first's features."""
        output = self.network(crops.flatten(0, 1))
        logits, features = (values.unflatten(0, crops.shape[:2]) for values in (output.logits, output.features))
        return logits.mean(1), features[:, 0]

    def _run(self, forward: Forward, pixels: Tensor) -> list[Tensor]:
        """If a GPU runs out of memory, this batch and all later ones are halved."""
        while True:
            try:
                pieces = [self._in_precision(forward, piece) for piece in pixels.split(self.batch_size)]
                return [torch.cat(values) for values in zip(*pieces, strict=True)]
            except torch.OutOfMemoryError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2

    def _in_precision(self, forward: Forward, pixels: Tensor) -> tuple[Tensor, ...]:
        with _one_at_a_time:
            if precision := self.network.autocast:
                results = forward(pixels)
                if precision != torch.float16 or results[-1].isfinite().all():  # float16 ends at 65,504
                    return results
            with exact_float32(self.network):
                return forward(pixels)
