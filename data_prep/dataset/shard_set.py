"""Opening a shard set, and reading any of its images by row.

A `ShardSet` is a folder with a manifest and one or more splits. Each `Split` consists of tar files and an index that
gives each image's tar, offset and length. Reading an image therefore takes one `pread`, so a sampler can ask for images
in any order.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from longtail.common.errors import UserError, suggest
from longtail.common.files import file_sha256
from longtail.common.prefetch import batched, drawn_ahead
from longtail.common.terminal import progress
from longtail.data_prep.dataset.manifest import RAW, SplitRecord, StoredFile, read_manifest
from longtail.data_prep.images.decode import decode
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.images.perceptual_hash import SIGNATURE_BYTES, signature_of
from longtail.data_prep.storage.image_cache import AbsentTars
from longtail.data_prep.storage.storage import ByteRange

MAX_OPEN_SHARDS = max(16, os.sysconf("SC_OPEN_MAX") // 8)
# Remote images are requested ROWS_PER_READING at a time, and READINGS_AHEAD such batches are prefetched.
ROWS_PER_READING, READINGS_AHEAD = 32, 8


class ShardSet:
    """A shard set in a local folder. Each split is opened when it is first asked for."""

    absent: AbsentTars | None = None

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder)
        self._splits: dict[str, Split] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.manifest.splits

    @property
    def location(self) -> str:
        """The folder or URL from which the set can be opened again."""
        return str(self.folder)

    @property
    def classes(self) -> list[str]:
        return self.manifest.classes

    @property
    def scored_split(self) -> str:
        """The split on which results are reported: `test`, or else `val`, or else `train`."""
        return next((name for name in ("test", "val") if name in self), "train")

    def split(self, name: str) -> "Split":
        if name not in self:
            raise UserError(f"{self.folder} has no '{name}' split. {suggest(name, self.manifest.splits)}")
        if name not in self._splits:
            self._splits[name] = Split(self.folder, name, self.manifest.splits[name], self.absent)
        return self._splits[name]

    def damaged_files(self) -> list[Path]:
        """Read every file, and return those that are missing or fail their checksum."""
        return [self.folder / file.name for file in self.manifest.files if not is_intact(self.folder, file, read=True)]


class ImageStore:
    """Random access to the images in some tars, by their row in the index. Use it from one thread at a time.

    For a remote set, `absent` lists the tars that have no local copy. Images in those tars are fetched with range
    requests.
    """

    def __init__(self, shards: Sequence[Path], index: np.ndarray, absent: AbsentTars | None = None) -> None:
        self.shards, self.index, self.absent = list(shards), index, absent
        self._descriptors: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.index)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_descriptors": {}}

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        """`close` is bound here, because Python may have cleared this module's names by the time it exits."""
        for descriptor in self._descriptors.values():
            close(descriptor)

    @property
    def labels(self) -> np.ndarray:
        return self.index["label"].astype(np.int64)

    def read(self, row: int) -> bytes:
        """Return the stored bytes of one image."""
        return next(self.start_reading([row])) if self.absent else self._pread(row)

    def read_many(self, rows: Iterable[int]) -> Iterator[bytes]:
        """Yield the stored bytes of `rows`, in order. Remote images are prefetched a few hundred rows ahead."""
        if not self.absent:
            yield from map(self._pread, rows)
            return
        for reading in drawn_ahead(map(self.start_reading, batched(rows, ROWS_PER_READING)), READINGS_AHEAD):
            yield from reading

    def start_reading(self, rows: Sequence[int]) -> Iterator[bytes]:
        """Start fetching the images in `rows` without waiting, and return an iterator over their bytes."""
        if not self.absent:
            return map(self._pread, rows)
        places = [
            ByteRange(self.shards[shard].name, offset, length, checksum)
            if self.shards[shard] in self.absent.paths
            else None
            for offset, checksum, _, shard, length, *_ in self.index[rows].tolist()
        ]
        fetched = self.absent.start_reading([place for place in places if place])
        return (next(fetched) if place else self._pread(row) for row, place in zip(rows, places, strict=True))

    def _pread(self, row: int) -> bytes:
        """Read an image from a local tar, and check its hash."""
        offset, checksum, _, shard, length, *_ = self.index[row].item()
        if shard not in self._descriptors:
            if len(self._descriptors) == MAX_OPEN_SHARDS:
                os.close(self._descriptors.pop(next(iter(self._descriptors))))
            self._descriptors[shard] = os.open(self.shards[shard], os.O_RDONLY)
        data = os.pread(self._descriptors[shard], length, offset)
        if xxhash.xxh3_64_intdigest(data) != checksum:
            raise damaged(self.shards[shard])
        return data

    def pixels(self, row: int) -> np.ndarray:
        """Return the image as an array of height × width × 3 bytes."""
        return self.decoded(row, self.read(row))

    def all_pixels(self) -> Iterator[np.ndarray]:
        return map(self.decoded, range(len(self)), self.read_many(range(len(self))))

    def decoded(self, row: int, data: bytes, rows_needed: int | None = None) -> np.ndarray:
        """Decode `data`, the stored bytes of image number `row`. This method is thread-safe.

        If `rows_needed` is given, only that many pixel rows from the top are sure to be decoded, which is faster.
        """
        *_, height, width, encoding = self.index[row].item()
        if encoding == RAW:
            return np.frombuffer(bytearray(data), np.uint8).reshape(height, width, 3)
        return decode(data, rows_needed)

    def joined(self, other: "ImageStore") -> "ImageStore":
        """Return a store that has these images followed by those of `other`."""
        index = np.concatenate([self.index, other.index])
        index["shard"][len(self) :] += len(self.shards)
        return ImageStore(self.shards + other.shards, index, self.absent or other.absent)


class Split(ImageStore):
    """One split of a shard set: its images, with their file names, hashes and group ids (such as patient ids)."""

    def __init__(self, folder: Path, name: str, record: SplitRecord, absent: AbsentTars | None = None) -> None:
        self.folder, self.name, self.record = folder, name, record
        self._descriptors = {}
        self._signatures: np.ndarray | None = None
        for file in record.files:
            is_absent = absent and folder / file.name in absent.paths
            if not is_absent and not is_intact(folder, file, read=file is record.index):
                raise damaged(folder / file.name)
        index = np.asarray(np.load(folder / record.index.name, mmap_mode="r"))
        super().__init__([folder / shard.name for shard in record.shards], index, absent)

    def sources(self) -> list[str]:
        """Return each image's original path, in the folder or archive that it was sharded from."""
        return list(self.each_source())

    def each_source(self) -> Iterator[str]:
        with self._checked(self.record.sources).open() as lines:
            yield from map(json.loads, lines)

    def signatures(self) -> np.ndarray:
        """Return each image's perceptual hash, as an array of images × 64 bytes.

        If the set does not store these hashes, every image is decoded to compute them.
        """
        if self.record.signatures:
            return np.load(self._checked(self.record.signatures))
        if self._signatures is None:
            signatures = np.empty((len(self), SIGNATURE_BYTES), np.uint8)
            with progress(f"Reading {self.name}", len(self)) as advance:
                for row, pixels in enumerate(self.all_pixels()):
                    signatures[row] = signature_of(pixels)
                    advance(1)
            self._signatures = signatures
        return self._signatures

    def ids(self) -> np.ndarray:
        """Return each image's id, a hash of its original file. The id is 0 if an older release sharded the image."""
        return np.load(self._checked(self.record.ids)) if self.record.ids else np.zeros(len(self), np.uint64)

    def keys(self) -> ImageKeys:
        """Return the hashes by which the images are recognised in other sets and folders."""
        return ImageKeys(self.ids(), self.index["content"], self.signatures())

    def groups(self) -> dict[str, np.ndarray]:
        """Return the hashed group ids, as one array for each kind of group, such as "patient" or "video".

        Each array has one value for each image, which is 0 if the image belongs to no group of that kind.
        """
        if not self.record.groups:
            return {}
        return dict(zip(self.record.group_kinds, np.load(self._checked(self.record.groups)).T, strict=True))

    def _checked(self, file: StoredFile) -> Path:
        if not is_intact(self.folder, file, read=True):
            raise damaged(self.folder / file.name)
        return self.folder / file.name


def groups_of(splits: Sequence[Split]) -> dict[str, np.ndarray]:
    """Return the hashed group ids (such as patient ids) of all `splits`, concatenated in order, by kind of id."""
    parts = [(split.groups(), np.zeros(len(split), np.uint64)) for split in splits]
    kinds = dict.fromkeys(kind for groups, _ in parts for kind in groups)
    return {kind: np.concatenate([own.get(kind, none) for own, none in parts]) for kind in kinds}


def is_intact(folder: Path, file: StoredFile, read: bool) -> bool:
    """Tell whether a file has its recorded size and, if `read` is true, its recorded checksum."""
    path = folder / file.name
    return path.is_file() and path.stat().st_size == file.bytes and (not read or file_sha256(path) == file.sha256)


def damaged(path: Path) -> UserError:
    """Return the error for a file that is missing or fails its checksum."""
    return UserError(
        f"{path} is damaged or missing. Copy it again, or mend it with the `longtail shard` command that made it. "
        "If it is in a cache, delete it: the same command fetches it again."
    )
