"""This process's batches, for training and for evaluation."""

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
from longtail.trainer.data.decoding import FIVE_CROPS, Decoder, Request, decoded_on_device
from longtail.trainer.data.transfer import copied, to_device
from longtail.trainer.data.workers import MAX_VIEWS, affordable_workers, decoded_by_workers
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.seeds import Purpose

MAX_WORKERS = 16
RESIDENT_SIDE = 64
RESIDENT_BYTES = 2 << 30

# Answers each request with views × rows × size × size × 3 bytes on the device.
Source = Callable[[Iterable[Request]], Generator[Tensor]]


class Loader:
    """Batches of a store's images as uint8 on the device. Small images are decoded once and then stay there."""

    def __init__(
        self,
        store: ImageStore,
        size: int,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int = 0,
        overlap_copies: bool = False,
        gpu_decode: bool = False,
    ) -> None:
        self.store, self.size, self.preprocessing, self.device = store, size, preprocessing, device
        self.workers, self.overlap_copies, self.gpu_decode = affordable_workers(workers), overlap_copies, gpu_decode
        self._decoder = Decoder(store, size, preprocessing)
        self._beton_readers: dict[tuple[int, int], Any] = {}

    def views(
        self, steps: Iterable[Step], local: slice, augments: Sequence[Augment]
    ) -> Generator[tuple[Step, list[Tensor]]]:
        """Each step with its slice `local`, once for each of `augments`, as images × 3 × size × size."""
        resized = {view: augment for view, augment in enumerate(augments) if augment.crop == "resized"}
        # Crops and the centre come in one request where they have the same source, so an image is decoded once.
        sources = [self._crop_source] * bool(resized) + [self._centre_source] * (len(resized) < len(augments))
        sources = list(dict.fromkeys(sources))

        def requests(source: Source, ahead: Iterable[Step]) -> Iterator[Request]:
            wants_centre = len(resized) < len(augments) and source == sources[-1]
            for step in ahead:
                boxes = self._boxes(step, resized)[:, local] if resized and source == sources[0] else None
                yield Request(step.rows[local], boxes, int(wants_centre))

        steps, *aheads = tee(steps, 1 + len(sources))
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(source(requests(source, ahead))))
                for source, ahead in zip(sources, aheads, strict=True)
            ]
            for step, *answers in zip(steps, *streams, strict=True):
                plain = [images for answer in answers for images in answer]
                views = []
                for view, augment in enumerate(augments):
                    images = plain.pop(0) if view in resized else plain[-1].clone()
                    random, fill = step.random(Purpose.AUGMENT, view), self.preprocessing.mean_colour
                    views.append(augmented(images, augment, random, len(step.rows), local, fill))
                yield step, views

    def evaluation(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        """Each batch of rows as `predict` sees it: as `centres`, or with `five_crops` images × 5 × 3 × size × size."""
        if not self.preprocessing.five_crops:
            yield from self.centres(batches)
            return
        with closing(self._from_cpu(Request(rows, fixed=FIVE_CROPS) for rows in batches)) as answers:
            yield from (views.transpose(0, 1).contiguous().permute(0, 1, 4, 2, 3) for views in answers)

    def centres(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        """Each batch of rows without augmentation, as images × 3 × size × size."""
        with closing(self._centre_source(Request(rows, fixed=1) for rows in batches)) as answers:
            yield from (views[0].permute(0, 3, 1, 2) for views in answers)

    def _boxes(self, step: Step, augments: dict[int, Augment]) -> np.ndarray:
        index, fit = self.store.index[step.rows], self.preprocessing.fit
        return np.stack(
            [
                random_boxes(index["height"], index["width"], augment.min_area, step.random(Purpose.CROP, view), fit)
                for view, augment in augments.items()
            ]
        )

    @property
    def _centre_source(self) -> Source:
        """Never FFCV or nvJPEG, so that evaluation and `predict` see the same pixels."""
        return self._from_resident_centres if self._can_hold(self.size) else self._from_cpu

    @property
    def _crop_source(self) -> Source:
        if self.gpu_decode:
            return self._from_nvjpeg
        # FFCV cannot pad, and knows nothing of the images that a run generates.
        if [shard.suffix for shard in self.store.shards] == [".beton"] and self.preprocessing.fit != "pad":
            return self._from_ffcv
        heights, widths = self.store.index["height"], self.store.index["width"]
        side = int(heights.max(initial=0))
        is_uniform = (heights == side).all() and (widths == side).all()
        # BatchCropper is exact only down to half the size.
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

    def _from_cpu(self, requests: Iterable[Request]) -> Generator[Tensor]:
        if not self.workers:
            yield from copied(self._decoder.answers(requests), self.device, self.overlap_copies)
            return
        pin = self.device.type == "cuda"
        yield from self._in_pieces(requests, lambda some: decoded_by_workers(self._decoder, some, self.workers, pin))

    def _from_ffcv(self, requests: Iterable[Request]) -> Generator[Tensor]:
        require_ffcv()
        threads = torch.get_num_threads()
        from longtail.trainer.data.beton import BetonReader

        torch.set_num_threads(threads)  # importing FFCV sets it to one

        def decoded(pieces: Iterator[Request]) -> Generator[Tensor]:
            if (first := next(pieces, None)) is not None:
                shape = first.views, len(first.rows)
                if shape not in self._beton_readers:
                    self._beton_readers[shape] = BetonReader(self.store, self.size, *shape, self.workers)
                yield from self._beton_readers[shape].decoded(chain([first], pieces))

        yield from self._in_pieces(requests, decoded)

    def _in_pieces(self, requests: Iterable[Request], decoded: Callable[..., Generator[Tensor]]) -> Generator[Tensor]:
        """Has each request decoded in pieces of up to MAX_VIEWS views, and joins those on the device."""
        piece_counts: deque[int] = deque()

        def pieces() -> Iterator[Request]:
            for request in requests:
                count = max(1, math.ceil(len(request.rows) / (MAX_VIEWS // request.views)))
                piece_counts.append(count)
                yield from map(request.part, np.array_split(np.arange(len(request.rows)), count))

        with closing(decoded(pieces())) as answers:
            arriving = copied(answers, self.device, self.overlap_copies)
            for first in arriving:
                rest = [next(arriving) for _ in range(piece_counts.popleft() - 1)]
                yield torch.cat([first, *rest], dim=1) if rest else first
