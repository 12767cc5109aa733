"""This process's batches, for training and for evaluation."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longtail.data_prep.shard_set import ImageStore
from longtail.data_prep.sharding.beton import require_ffcv
from longtail.trainer.load.augment import augmented
from longtail.trainer.load.decoding import Decoder, Request, decoded, decoded_on_device
from longtail.trainer.load.transfer import copied, to_device
from longtail.trainer.load.views import random_boxes
from longtail.trainer.plan.plan import Step
from longtail.trainer.plan.seeds import Purpose
from longtail.trainer.settings.images import Augment, Preprocessing

MAX_WORKERS = 16
RESIDENT_SIDE = 64
RESIDENT_BYTES = 2 << 30
IMAGES_PER_REQUEST = 64  # small, so that every worker helps with a large batch and shared memory stays modest


class Loader:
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
        self.store, self.size, self.device, self.workers = store, size, device, workers
        self.overlap_copies, self.gpu_decode = overlap_copies, gpu_decode
        self._decoder = Decoder(store, size, preprocessing)
        self._is_small = size <= RESIDENT_SIDE and len(store) * size**2 * 3 <= RESIDENT_BYTES
        self._beton_readers: dict[int, Any] = {}

    def training(self, steps: Iterable[Step], local: slice, augment: Augment) -> Generator[tuple[Step, Tensor]]:
        """Each step with its slice `local`, augmented, as uint8 images × 3 × height × width on the device."""
        with closing(self.views(steps, local, [augment])) as batches:
            yield from ((step, images) for step, (images,) in batches)

    def views(
        self, steps: Iterable[Step], local: slice, augments: Sequence[Augment]
    ) -> Generator[tuple[Step, list[Tensor]]]:
        """As `training`, with one batch for each of `augments`. View 0 is the batch that `training` gives."""
        steps, ahead = tee(steps)
        steps, also_ahead = tee(steps)
        centres = self._centres(step.rows[local] for step in ahead for one in augments if one.crop == "pad")
        crops = self._crops(
            Request(step.rows[local], self._boxes(step, one, view)[local])
            for step in also_ahead
            for view, one in enumerate(augments)
            if one.crop == "resized"
        )
        with closing(centres), closing(crops):
            for step in steps:
                views = []
                for view, one in enumerate(augments):
                    images = next(centres if one.crop == "pad" else crops)
                    views.append(augmented(images, one, step.random(Purpose.AUGMENT, view), len(step.rows), local))
                yield step, views

    def evaluation(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        with closing(self._centres(batches)) as centres:
            yield from (images.permute(0, 3, 1, 2) for images in centres)

    def _boxes(self, step: Step, augment: Augment, view: int) -> np.ndarray:
        index = self.store.index[step.rows]
        return random_boxes(index["height"], index["width"], augment.min_area, step.random(Purpose.CROP, view))

    @cached_property
    def _resident(self) -> Tensor:
        with closing(self._streamed([Request(np.arange(len(self.store)))], workers=0)) as images:
            return next(images)

    def _centres(self, batches: Iterable[np.ndarray]) -> Generator[Tensor]:
        if self._is_small:
            yield from (self._resident.index_select(0, to_device(rows, self.device)) for rows in batches)
        else:
            yield from self._streamed(map(Request, batches), self.workers)

    def _crops(self, requests: Iterable[Request]) -> Generator[Tensor]:
        if self.gpu_decode:
            yield from decoded_on_device(self.store, requests, self.size, self.device)
        else:
            yield from self._streamed(requests, self.workers)

    def _streamed(self, requests: Iterable[Request], workers: int) -> Generator[Tensor]:
        piece_counts: deque[int] = deque()

        def pieces() -> Iterator[Request]:
            for rows, boxes in requests:
                cuts = np.array_split(np.arange(len(rows)), -(-len(rows) // IMAGES_PER_REQUEST))
                piece_counts.append(len(cuts))
                yield from (Request(rows[cut], None if boxes is None else boxes[cut]) for cut in cuts)

        arriving = copied(self._decoded(pieces(), workers), self.device, self.overlap_copies)
        for first in arriving:
            rest = [next(arriving) for _ in range(piece_counts.popleft() - 1)]
            yield torch.cat([first, *rest]) if rest else first

    def _decoded(self, requests: Iterator[Request], workers: int) -> Iterator[Tensor]:
        peek, requests = tee(requests)
        first = next(peek, None)
        del peek
        # Centres never go through FFCV, so that evaluation and `predict` see the same pixels. Nor do generated images.
        if first is None or first.boxes is None or [shard.suffix for shard in self.store.shards] != [".beton"]:
            return decoded(self._decoder, requests, workers, pin=self.device.type == "cuda")
        require_ffcv()
        threads = torch.get_num_threads()
        from longtail.trainer.load.beton import BetonReader

        torch.set_num_threads(threads)  # importing FFCV sets it to one
        if len(first.rows) not in self._beton_readers:
            self._beton_readers[len(first.rows)] = BetonReader(self.store, self.size, len(first.rows), workers)
        return self._beton_readers[len(first.rows)].decoded(requests)
