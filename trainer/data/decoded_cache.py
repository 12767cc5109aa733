"""A cache of decoded images, so that a node does not decode the same JPEG again in every epoch.

Training images are cached whole, because each epoch crops them differently. Validation images are cached after resizing
and cropping. Either way the network gets exactly the pixels that it would get without a cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import PIL
import simplejpeg
import torch
import xxhash

from longtail.common.files import digest
from longtail.common.machine import usable_memory
from longtail.common.prefetch import batched, drawn_ahead
from longtail.common.terminal import explain, say
from longtail.data_prep.dataset.shard_set import READINGS_AHEAD, ROWS_PER_READING, ImageStore
from longtail.trainer.data.array_cache import HEADER_BYTES, ArrayCache
from longtail.trainer.data.decoding import Decoder, Request
from longtail.trainer.data.views import centre_view

AUTO_SHARE_OF_MEMORY = 0.5
# These versions are part of the cache file's name, because another version might give slightly different pixels.
LIBRARY_VERSIONS = [simplejpeg.__version__, PIL.__version__, str(torch.__version__)]


def cache_limit(gigabytes: float | str, device: torch.device) -> int:
    """Return the bytes that the setting `decoded_cache_gb` allows on a node.

    `auto` turns the cache on only when training on a GPU. On a CPU, decoding takes a negligible share of the time.
    """
    if gigabytes != "auto":
        return int(float(gigabytes) * 1e9)
    return int(usable_memory() * AUTO_SHARE_OF_MEMORY) if device.type == "cuda" else 0


class DecodedCache:
    """Divides a node's cache space between a run's validation crops and its training images.

    Validation crops have priority, since caching one saves a resize as well as a decode. The training images get the
    remaining space.

    Args:
        limit: The most bytes to cache on the node.
        val: The validation images, if the run has any.
        size: The side of a validation crop, in pixels.
    """

    def __init__(self, limit: int, val: ImageStore | None = None, size: int = 0) -> None:
        self._val = val
        self._view_limit = min(limit, len(val) * (HEADER_BYTES + 3 * size**2)) if val else 0
        self._image_limit = limit - self._view_limit
        # The open cache file for each kind ("images" or "views"). When a stage trains on different images, its file
        # replaces the previous one, which frees that disk space.
        self._latest: dict[str, tuple[str, ArrayCache | None]] = {}

    def for_training(self, decoder: Decoder) -> Decoder:
        """Return a decoder like `decoder` that caches whole images, beginning with those of the rarest classes.

        Class-aware samplers draw the images of small classes most often, so those are the most useful to cache.
        Instance sampling draws all images equally often, so the order does not matter to it.
        """
        index, labels = decoder.store.index, decoder.store.labels
        shapes = np.column_stack([index["height"], index["width"], np.full(len(index), 3)])
        rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
        cache = self._open("images", [], decoder.store, shapes, rarest_first, self._image_limit)
        return _ImageCachingDecoder(decoder, cache) if cache else decoder

    def for_evaluation(self, decoder: Decoder) -> Decoder:
        """Wrap the validation split's decoder so that it caches centre crops. Return any other decoder unchanged."""
        if decoder.store is not self._val:
            return decoder
        rows, size = len(decoder.store), decoder.size
        shapes, settings = np.tile([size, size, 3], (rows, 1)), [size, decoder.preprocessing.model_dump(mode="json")]
        cache = self._open("views", settings, decoder.store, shapes, np.arange(rows), self._view_limit)
        return ViewCachingDecoder(decoder, cache) if cache else decoder

    def _open(
        self, kind: str, settings: list[object], store: ImageStore, shapes: np.ndarray, order: np.ndarray, limit: int
    ) -> ArrayCache | None:
        if not limit:
            return None
        checksums = store.index["checksum"]
        name = f"{kind}-{digest([xxhash.xxh3_128_hexdigest(checksums[order].tobytes()), settings, LIBRARY_VERSIONS])}"
        if kind not in self._latest or self._latest[kind][0] != name:
            self._latest[kind] = name, None
            try:
                self._latest[kind] = name, ArrayCache(name, shapes, checksums, order, limit)
            except OSError as error:
                say(f"Loading without a decoded cache ({explain(error)}). Set TMPDIR to a folder on a local disk.")
        return self._latest[kind][1]


class _CachingDecoder(Decoder):
    """A decoder that skips reading the image file of any row that is cached, and yields `b""` in its place."""

    def __init__(self, plain: Decoder, cache: ArrayCache) -> None:
        super().__init__(plain.store, plain.size, plain.preprocessing)
        self.cache = cache

    def start_reading(self, rows: Sequence[int]) -> Iterator[bytes]:
        is_cached = [self.cache.is_written(row) for row in rows]
        files = self.store.start_reading([row for row, cached in zip(rows, is_cached, strict=True) if not cached])
        return (b"" if cached else next(files) for cached in is_cached)

    def read_many(self, rows: Iterable[int]) -> Iterator[bytes]:
        readings = map(self.start_reading, batched(rows, ROWS_PER_READING))
        return chain.from_iterable(drawn_ahead(readings, READINGS_AHEAD if self.store.absent else 0))

    def cached(self, row: int, data: bytes, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `transform(decoded image)` for this row. Read it from the cache, or else compute it and cache it."""
        if not data and (array := self.cache.read(row)) is not None:
            return array
        array = transform(self.store.decoded(row, data or self.store.read(row)))
        if self.cache.has_slot(row):
            self.cache.write(row, array)
        return array


class _ImageCachingDecoder(_CachingDecoder):
    def pixels(self, row: int, data: bytes, rows_needed: int | None) -> np.ndarray:
        if not self.cache.has_slot(row):
            return super().pixels(row, data, rows_needed)
        return self.cached(row, data, lambda image: image)


class ViewCachingDecoder(_CachingDecoder):
    """A decoder that caches each image's centre crop. It cannot serve random crops."""

    def fill(self, batch: np.ndarray, request: Request, files: Iterable[bytes]) -> None:
        for at, (row, data) in enumerate(zip(request.rows.tolist(), files, strict=True)):
            batch[0, at] = self.cached(row, data, lambda image: centre_view(image, self.size, self.preprocessing))
