"""The images that `longtail predict` is given: files on a disk or in a store, or a shard set's split."""

import json
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cache, partial, reduce
from itertools import count, groupby, islice, repeat, tee
from pathlib import Path
from typing import NamedTuple

from longtail.common.errors import UserError
from longtail.common.files import digest, local_path
from longtail.common.prefetch import prefetch_map
from longtail.common.terminal import say
from longtail.common.urls import is_url, without_secrets
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.shard_set import ImageStore, groups_of
from longtail.data_prep.images.circumstances import UNKNOWN_CIRCUMSTANCES
from longtail.data_prep.images.decode import MAX_FILE_BYTES, BadImage
from longtail.data_prep.sources.catalog import split_name
from longtail.data_prep.sources.files.places import Bucket, is_image_name
from longtail.data_prep.sources.packaged.stored import unique_names
from longtail.data_prep.sources.reading import is_shard_set
from longtail.data_prep.storage.buckets import explaining_stores, is_web, path_at
from longtail.data_prep.storage.staging import open_set
from longtail.data_prep.storage.storage import Storage
from longtail.trainer.evaluation.pooling import named_kind
from longtail.trainer.inference.inputs import Input, StoredImage, image_files, listed_files

ALL = "all"
NO_ROW = -1
FETCHES_AT_ONCE, FETCH_ATTEMPTS = 32, 3


class ImageRef(NamedTuple):
    """Where to find one image, without its pixels."""

    name: str
    version: str | None = None  # A string that changes with the image's content. None for a local file.
    row: int = NO_ROW  # The image's index in its shard set, or NO_ROW if it is not from one.
    group: str | None = None  # This names the image's group, for `--pool`.
    # The image's place, date and site from a table, for `--context`.
    circumstances: Sequence[int] = UNKNOWN_CIRCUMSTANCES
    boxes_digest: str = ""


def identify(image: ImageRef) -> tuple[str, str]:
    """Return a key that identifies the image under any path, and a stamp that changes if its prediction may."""
    key, stamp = _identify_content(image)
    is_plain = tuple(image.circumstances) == UNKNOWN_CIRCUMSTANCES and not image.boxes_digest
    return key, stamp if is_plain else digest([stamp, image.circumstances, image.boxes_digest])


def _identify_content(image: ImageRef) -> tuple[str, str]:
    if image.row != NO_ROW:  # Two images in a shard set may have the same name, so the key includes the content.
        return digest([image.name, image.version]), digest(image.version)
    if image.version is not None:
        return digest(image.name), digest(image.version)
    key = digest(os.path.realpath(image.name))
    try:
        status = Path(image.name).stat()
    except OSError:
        return key, "missing"
    # Include ctime, because a file that is replaced by a copy can keep its size and mtime, but not its ctime.
    return key, digest([status.st_size, status.st_mtime_ns, status.st_ctime_ns])


class ImageSource(ABC):
    is_set = has_boxes = False
    pooled_by: str | None = None  # The `--pool` column, if any. `images` then lists groups instead of single images.

    @abstractmethod
    def images(self) -> Iterator[ImageRef]:
        """Yield the images in order. Call this only once, since the source may be standard input."""

    @abstractmethod
    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        """Yield each of `images` as an `Input` for `Predictor`. Remote images are prefetched."""

    def box_cells(self, image: ImageRef) -> list[str]:
        """Return the value of the output column `box` for each input that `image` produces."""
        return [""]


class ImageList:
    """A source's images, listed once into a temporary file so that memory does not grow with their number."""

    def __init__(self, source: ImageSource) -> None:
        self.source, self._length = source, 0
        self._file = tempfile.TemporaryFile("w+")  # noqa: SIM115 (The finaliser closes it.)
        weakref.finalize(self, self._file.close)
        for image in source.images():
            self._file.write(json.dumps(image) + "\n")
            self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[ImageRef]:
        return (image for _, image in self.numbered())

    def numbered(self, work_shard: WorkShard | None = None) -> Iterator[tuple[int, ImageRef]]:
        """Yield (position, image) for each image, or only for those in `work_shard` if that is given.

        All calls share one open file, so finish iterating before you call this again.
        """
        own = work_shard.of(len(self)) if work_shard else range(len(self))
        self._file.seek(0)
        for position, line in islice(enumerate(self._file), own.start, own.stop):
            yield position, ImageRef(*json.loads(line))


def open_source(paths: Sequence[str], listing: Path | None, split: str | None, pool: str | None = None) -> ImageSource:
    with explaining_stores():
        sets = [path for path in paths if _is_set(path)]
    if sets and (len(paths) > 1 or listing):
        raise UserError(f"{sets[0]} is a shard set, which is predicted alone. Give other images to another command.")
    if split and not sets:
        raise UserError("--split chooses among the images of a shard set, and none was given. Leave it out.")
    if pool and not sets:
        raise UserError("--pool needs a table that has the images' paths and that column, or a shard set with groups.")
    return SetImages(sets[0], split, pool) if sets else FileSource(paths, listing)


def _is_set(path: str) -> bool:
    if not is_url(path):
        return is_shard_set(local_path(path, "An image"))
    return not is_image_name(without_secrets(path)) and (is_web(path) or is_shard_set(path_at(path, "the images")))


class FileSource(ImageSource):
    """Image files and folders, on a disk or at URLs."""

    def __init__(self, paths: Sequence[str], listing: Path | None) -> None:
        self._paths, self._listing = paths, listing

    def images(self) -> Iterator[ImageRef]:
        for path in self._paths:
            yield from _remote_images(path) if is_url(path) else (ImageRef(str(file)) for file in image_files(path))
        for file in listed_files(self._listing) if self._listing else ():
            yield ImageRef(_checked_url(file), "") if isinstance(file, str) else ImageRef(str(file))

    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        for is_local, stretch in groupby(images, key=lambda image: image.version is None):
            if is_local:
                yield from (Input(image.name, image.name) for image in stretch)
            else:
                yield from prefetch_map(_fetch, stretch, FETCHES_AT_ONCE)


def _remote_images(url: str) -> list[ImageRef]:
    if is_image_name(_checked_url(url)):
        return [ImageRef(url, "")]
    with explaining_stores():
        bucket = Bucket(path_at(url, "the images"), leave_out=Path())
        names = bucket.listing.images
    if not names:
        raise UserError(f"{url} holds no images.")
    return [ImageRef(f"{url.rstrip('/')}/{name}", bucket.origin.stamp(name)) for name in names]


def _checked_url(url: str) -> str:
    if without_secrets(url) != url:
        raise UserError(f"{url} has a password or a query, which its rows would repeat. Use its store's own login.")
    return url


@cache
def _store(top: str) -> Storage:
    return Storage(top, FETCH_ATTEMPTS)


def _fetch(image: ImageRef) -> Input:
    scheme, _, rest = image.name.partition("://")
    host, _, name = rest.partition("/")
    try:
        # One byte past the limit is enough to show that a file is too large.
        return Input(image.name, _store(f"{scheme}://{host}").read(name, end=MAX_FILE_BYTES + 1))
    except UserError as error:
        return Input(image.name, BadImage(str(error)))


class SetImages(ImageSource):
    """The images of a shard set, under their original file names. A remote set is streamed, not copied to disk."""

    is_set = True

    def __init__(self, location: str, split: str | None, pool: str | None) -> None:
        self.shard_set = shard_set = open_set(location, splits=(), cache_gb=0)
        wanted = split_name(split) if split else shard_set.scored_split
        self._splits = [shard_set.split(name) for name in (shard_set.manifest.splits if wanted == ALL else [wanted])]
        if not split and len(shard_set.manifest.splits) > 1:
            say(f"Predicting the split '{wanted}'. --split names another, or all.")
        self._pool = pool

    def images(self) -> Iterator[ImageRef]:
        rows, groups = count(), self._group_names(self._pool) if self._pool else repeat(None)
        for split in self._splits:
            for source, content in zip(split.each_source(), split.index["content"], strict=True):
                yield ImageRef(source, str(content), next(rows), next(groups))

    def inputs(self, images: Iterable[ImageRef]) -> Generator[Input]:
        splits: list[ImageStore] = list(self._splits)
        store = reduce(ImageStore.joined, splits)
        images, ahead = tee(images)
        for (name, version, row, *_), data in zip(images, store.read_many(image.row for image in ahead), strict=True):
            yield Input(name, StoredImage(partial(store.decoded, row, data), int(str(version))))

    def _group_names(self, column: str) -> Iterator[str]:
        """Yield each image's group name. A set stores only hashed group ids, so the first image's name is used."""
        groups = groups_of(self._splits)
        names = unique_names([source for split in self._splits for source in split.each_source()])
        first: dict[int, str] = {}
        for group, name in zip(groups[named_kind(groups, column)].tolist(), names, strict=True):
            yield first.setdefault(group, name) if group else name
