"""The data loader: one rank's batches for training and for evaluation, as uint8 tensors on its device.

The loader draws no random numbers of its own. Each `Step` lists its images, and supplies the random generators for
their crops and augmentations. So the pixels are the same for any number of ranks and workers, and after resuming.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from itertools import chain, tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.sharding.ffcv_writer import require_ffcv
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.augment import augmented
from longtail.trainer.data.crops import BatchCropper, random_boxes
from longtail.trainer.data.decoded_cache import DecodedCache, ViewCachingDecoder
from longtail.trainer.data.decoding import FIVE_CROPS, Decoder, Request, decoded_on_device
from longtail.trainer.data.transfer import copied, to_device
from longtail.trainer.data.workers import MAX_VIEWS, affordable_workers, decoded_by_workers
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.seeds import Purpose

MAX_WORKERS = 16
# Images of at most RESIDENT_SIDE pixels a side are kept in device memory, if they total at most RESIDENT_BYTES.
RESIDENT_SIDE = 64
RESIDENT_BYTES = 2 << 30

# A function that decodes each request into a uint8 tensor of views × rows × size × size × 3 on the device.
Source = Callable[[Iterable[Request]], Generator[Tensor]]


class Loader:
    """Loads batches of images from an `ImageStore`.

    Photos are decoded and cropped on the CPU, in `workers` processes and through the decoded `cache` if there is one.
    Small images, such as CIFAR's, are decoded once and stay resident on the device.
    """

    def __init__(
        self,
        store: ImageStore,
        size: int,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int = 0,
        overlap_copies: bool = False,
        gpu_decode: bool = False,
        cache: DecodedCache | None = None,
    ) -> None:
        self.store, self.size, self.preprocessing, self.device = store, size, preprocessing, device
        self.workers, self.overlap_copies, self.gpu_decode = affordable_workers(workers), overlap_copies, gpu_decode
        self._decoder, self._cache = Decoder(store, size, preprocessing), cache
        self._beton_readers: dict[tuple[int, int], Any] = {}

    def views(
        self, steps: Iterable[Step], local: slice, augments: Sequence[Augment]
    ) -> Generator[tuple[Step, list[Tensor]]]:
        """Yield each step with this rank's training images, as one images × 3 × size × size tensor per `Augment`.

        `local` is this rank's slice of the global batch.
        """
        # The base image of each augmented view is either a random resized crop or the centre crop.
        resized = {view: augment for view, augment in enumerate(augments) if augment.draws_box}
        needs_centre = len(resized) < len(augments)

        def stream(source: Source, steps: Iterable[Step], crops: bool, centre: bool) -> Generator[Tensor]:
            requests = (
                Request(step.rows[local], self._boxes(step, resized)[:, local] if crops else None, int(centre))
                for step in steps
            )
            if source == self._from_cpu and self._cache:
                return self._from_cpu(requests, self._cache.for_training(self._decoder))
            return source(requests)

        if resized and needs_centre and self._crop_source != self._centre_source:
            steps, for_crops, for_centres = tee(steps, 3)
            streams = [
                stream(self._crop_source, for_crops, crops=True, centre=False),
                stream(self._centre_source, for_centres, crops=False, centre=True),
            ]
        else:  # one request gets all the views, so each image is decoded once
            steps, for_all = tee(steps)
            source = self._crop_source if resized else self._centre_source
            streams = [stream(source, for_all, crops=bool(resized), centre=needs_centre)]

        with ExitStack() as stack:
            for one in streams:
                stack.callback(one.close)
            for step, *answers in zip(steps, *streams, strict=True):
                # the random crops, followed by the centre crop
                plain = [images for answer in answers for images in answer]
                views = []
                for view, augment in enumerate(augments):
                    images = plain.pop(0) if view in resized else plain[-1].clone()
                    random, fill = step.random(Purpose.AUGMENT, view), self.preprocessing.mean_colour
                    views.append(augmented(images, augment, random, len(step.rows), local, fill))
                yield step, views

    def evaluation(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        """Yield each batch preprocessed as in `predict`: centre crops, or images × 5 × 3 × size × size (five-crop)."""
        if not self.preprocessing.five_crops:
            yield from self.centres(batches)
            return
        with closing(self._from_cpu(Request(rows, fixed=FIVE_CROPS) for rows in batches)) as answers:
            yield from (views.transpose(0, 1).contiguous().permute(0, 1, 4, 2, 3) for views in answers)

    def centres(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        """Yield the centre views of each batch of rows, as images × 3 × size × size."""
        requests = (Request(rows, fixed=1) for rows in batches)
        if self._centre_source == self._from_cpu and self._cache:
            answers = self._from_cached_views(requests, self._cache)
        else:
            answers = self._centre_source(requests)
        with closing(answers):
            yield from (views[0].permute(0, 3, 1, 2) for views in answers)

    def _boxes(self, step: Step, augments: dict[int, Augment]) -> np.ndarray:
        index, fit = self.store.index[step.rows], self.preprocessing.fit
        boxes = []
        for view, augment in augments.items():
            random, is_window = step.random(Purpose.CROP, view), augment.crop == "window"
            boxes.append(random_boxes(index["height"], index["width"], augment.min_area, random, fit, is_window))
        return np.stack(boxes)

    @property
    def _centre_source(self) -> Source:
        """The source of centre crops. It is never FFCV or nvJPEG, so that evaluation matches `predict` exactly."""
        return self._from_resident_centres if self._can_hold(self.size) else self._from_cpu

    @property
    def _crop_source(self) -> Source:
        if self.gpu_decode:
            return self._from_nvjpeg
        # FFCV cannot pad, and cannot read the images that a run generates.
        if [shard.suffix for shard in self.store.shards] == [".beton"] and self.preprocessing.fit != "pad":
            return self._from_ffcv
        heights, widths = self.store.index["height"], self.store.index["width"]
        side = int(heights.max(initial=0))
        is_uniform = (heights == side).all() and (widths == side).all()
        # BatchCropper is exact only when it shrinks an image by a factor of two or less.
        is_small = self._can_hold(side) and self._can_hold(self.size) and side <= 2 * self.size
        return self._from_resident_images if is_uniform and is_small else self._from_cpu

    def _can_hold(self, side: int) -> bool:
        return side <= RESIDENT_SIDE and len(self.store) * side**2 * 3 <= RESIDENT_BYTES

    @cached_property
    def _resident_centres(self) -> Tensor:
        return next(self._decoder.answers([Request(np.arange(len(self.store)), fixed=1)])).to(self.device)

    @cached_property
    def _resident_images(self) -> Tensor:
        return torch.from_numpy(np.stack(list(self.store.all_pixels()))).to(self.device)

    def _from_resident_centres(self, requests: Iterable[Request]) -> Generator[Tensor]:
        for request in requests:
            yield self._resident_centres[0].index_select(0, to_device(request.rows, self.device))[None]

    def _from_resident_images(self, requests: Iterable[Request]) -> Generator[Tensor]:
        cropped = BatchCropper(self._resident_images.shape[1], self.size, self.device)
        for rows, boxes, _ in requests:
            assert boxes is not None
            images = self._resident_images.index_select(0, to_device(np.tile(rows, len(boxes)), self.device))
            yield cropped(images, boxes.reshape(-1, 4)).unflatten(0, boxes.shape[:2])

    def _from_nvjpeg(self, requests: Iterable[Request]) -> Generator[Tensor]:
        yield from decoded_on_device(self._decoder, requests, self.device)

    def _from_cpu(self, requests: Iterable[Request], caching_decoder: Decoder | None = None) -> Generator[Tensor]:
        decoder = caching_decoder or self._decoder
        if not self.workers:
            yield from copied(decoder.answers(requests), self.device, self.overlap_copies)
            return
        pin = self.device.type == "cuda"
        yield from self._in_pieces(requests, lambda pieces: decoded_by_workers(decoder, pieces, self.workers, pin))

    def _from_cached_views(self, requests: Iterable[Request], cache: DecodedCache) -> Generator[Tensor]:
        """Once every view is cached, read them without workers. Forking those would take longer than the reading."""
        decoder = cache.for_evaluation(self._decoder)
        if isinstance(decoder, ViewCachingDecoder):
            requests = list(requests)
            if all(decoder.cache.is_written(row) for request in requests for row in request.rows.tolist()):
                yield from copied(decoder.answers(requests), self.device, self.overlap_copies)
                return
        yield from self._from_cpu(requests, decoder)

    def _from_ffcv(self, requests: Iterable[Request]) -> Generator[Tensor]:
        require_ffcv()
        threads = torch.get_num_threads()
        from longtail.trainer.data.beton import BetonReader

        torch.set_num_threads(threads)  # importing FFCV sets torch's thread count to 1

        def decoded(pieces: Iterator[Request]) -> Generator[Tensor]:
            if (first := next(pieces, None)) is not None:
                shape = first.views, len(first.rows)
                if shape not in self._beton_readers:
                    self._beton_readers[shape] = BetonReader(self.store, self.size, *shape, self.workers)
                yield from self._beton_readers[shape].decoded(chain([first], pieces))

        yield from self._in_pieces(requests, decoded)

    def _in_pieces(self, requests: Iterable[Request], decoded: Callable[..., Generator[Tensor]]) -> Generator[Tensor]:
        """Split each request into pieces of at most MAX_VIEWS crops, decode them, and concatenate on the device."""
        piece_counts: deque[int] = deque()

        def pieces() -> Iterator[Request]:
            for request in requests:
                count = max(1, math.ceil(len(request.rows) / (MAX_VIEWS // request.views)))
                piece_counts.append(count)
                yield from map(request.subset, np.array_split(np.arange(len(request.rows)), count))

        with closing(decoded(pieces())) as answers:
            arriving = copied(answers, self.device, self.overlap_copies)
            for first in arriving:
                rest = [next(arriving) for _ in range(piece_counts.popleft() - 1)]
                yield torch.cat([first, *rest], dim=1) if rest else first
