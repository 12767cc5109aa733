"""The images that `longtail predict` is given: files on a disk or in a store, or a shard set's split."""

import json
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial, reduce
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple, Protocol

from longtail.common.errors import UserError
from longtail.common.files import local_path
from longtail.common.terminal import say
from longtail.common.urls import is_url, without_secrets
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.shard_set import ImageStore
from longtail.data_prep.images.decode import MAX_FILE_BYTES, PassingFailure, check_file_size
from longtail.data_prep.sources.catalog import split_name
from longtail.data_prep.sources.files.places import Bucket, is_image_name
from longtail.data_prep.sources.reading import is_shard_set
from longtail.data_prep.storage.buckets import explaining_stores, is_web, path_at
from longtail.data_prep.storage.staging import open_set
from longtail.data_prep.storage.storage import Storage
from longtail.trainer.inference.inputs import Input, StoredImage, image_files, listed_files

ALL = "all"
FETCHES_AT_ONCE, FETCH_ATTEMPTS = 32, 3


class ImageRef(NamedTuple):
    name: str
    version: str | None = None  # changes with the image. None for a local file, whose times are looked up if needed
    row: int = 0  # among the images of a set


class ImageSource(Protocol):
    is_set: bool
    total: int  # the images of all shares, known once `entries` has ended

    def entries(self, share: WorkShard | None) -> Iterator[ImageRef]: ...

    def inputs(self, entries: Iterable[ImageRef]) -> Generator[Input]: ...


def open_source(paths: Sequence[str], listing: Path | None, split: str | None) -> ImageSource:
    with explaining_stores():
        sets = [path for path in paths if _is_set(path)]
    if sets and (len(paths) > 1 or listing):
        raise UserError(f"{sets[0]} is a shard set, which is predicted alone. Give other images to another command.")
    if split and not sets:
        raise UserError("--split chooses among the images of a shard set, and none was given. Leave it out.")
    return SetImages(sets[0], split) if sets else FileSource(paths, listing)


def _is_set(path: str) -> bool:
    if not is_url(path):
        return is_shard_set(local_path(path, "An image"))
    return not is_image_name(without_secrets(path)) and (is_web(path) or is_shard_set(path_at(path, "the images")))


class FileSource:
    is_set, total = False, 0

    def __init__(self, paths: Sequence[str], listing: Path | None) -> None:
        self._paths, self._listing = paths, listing and local_path(listing, "--list")

    def entries(self, share: WorkShard | None) -> Iterator[ImageRef]:
        if share is None:
            yield from self._counted()
            return
        with tempfile.TemporaryFile("w+") as waiting:  # a share's stretch follows from the total
            waiting.writelines(json.dumps(entry) + "\n" for entry in self._counted())
            waiting.seek(0)
            own = share.of(self.total)
            yield from (ImageRef(*json.loads(line)) for line in islice(waiting, own.start, own.stop))

    def inputs(self, entries: Iterable[ImageRef]) -> Generator[Input]:
        pool = ThreadPoolExecutor(FETCHES_AT_ONCE)
        try:
            for name, version, _ in entries:
                yield Input(name, name if version is None else pool.submit(_fetched, name))
        finally:
            pool.shutdown(wait=False)

    def _counted(self) -> Iterator[ImageRef]:
        for self.total, entry in enumerate(self._all(), start=1):  # noqa: B020
            yield entry

    def _all(self) -> Iterator[ImageRef]:
        for path in self._paths:
            yield from _objects(path) if is_url(path) else (ImageRef(str(file)) for file in image_files(path))
        for file in listed_files(self._listing) if self._listing else ():
            yield ImageRef(_public(file), "") if isinstance(file, str) else ImageRef(str(file))


def _objects(url: str) -> list[ImageRef]:
    if is_image_name(_public(url)):
        return [ImageRef(url, "")]
    with explaining_stores():
        bucket = Bucket(path_at(url, "the images"), leave_out=Path())
        names = bucket.listing.images
    if not names:
        raise UserError(f"{url} holds no images.")
    return [ImageRef(f"{url.rstrip('/')}/{name}", bucket.origin.stamp(name)) for name in names]


def _public(url: str) -> str:
    if without_secrets(url) != url:
        raise UserError(f"{url} has a password or a query, which its rows would repeat. Use its store's own login.")
    return url


@cache
def _store(top: str) -> Storage:
    return Storage(top, FETCH_ATTEMPTS)


def _fetched(url: str) -> bytes:
    scheme, _, rest = url.partition("://")
    host, _, name = rest.partition("/")
    try:
        content = _store(f"{scheme}://{host}").read(name, end=MAX_FILE_BYTES + 1)
    except UserError as error:
        raise PassingFailure(str(error)) from None
    check_file_size(len(content))
    return content


class SetImages:
    """Each image is named by its source. Of a set at a URL only the index is copied, since each is read once."""

    is_set = True

    def __init__(self, location: str, split: str | None) -> None:
        self.shard_set = shard_set = open_set(location, splits=(), cache_gb=0)
        wanted = split_name(split) if split else shard_set.scored_split
        self._splits = [shard_set.split(name) for name in (shard_set.manifest.splits if wanted == ALL else [wanted])]
        self.total = sum(map(len, self._splits))
        if not split and len(shard_set.manifest.splits) > 1:
            say(f"Predicting the split '{wanted}'. --split names another, or all.")

    def entries(self, share: WorkShard | None) -> Iterator[ImageRef]:
        own, first = (share or WorkShard(0, 1)).of(self.total), 0
        for split in self._splits:
            contents = split.index["content"]
            for row, source in islice(
                enumerate(split.each_source()), *(max(0, at - first) for at in (own.start, own.stop))
            ):
                yield ImageRef(source, str(contents[row]), first + row)
            first += len(split)

    def inputs(self, entries: Iterable[ImageRef]) -> Generator[Input]:
        splits: list[ImageStore] = list(self._splits)
        store = reduce(ImageStore.joined, splits)
        entries, ahead = tee(entries)
        for (name, version, row), data in zip(entries, store.read_many(entry.row for entry in ahead), strict=True):
            yield Input(name, StoredImage(partial(store.decoded, row, data), int(str(version))))
