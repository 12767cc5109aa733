"""Writing one WebDataset tar, and the index that locates each image in it."""

import hashlib
import json
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from longtail.data_prep.dataset.manifest import INDEX_ROW, JPEG, StoredFile
from longtail.data_prep.images.decode import RegularImage
from longtail.data_prep.storage.buckets import saving

BLOCK = tarfile.BLOCKSIZE
_BLANK = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


def member_header(name: str, size: int) -> bytes:
    """Return the tar header of a file with a short name. This equals `tarfile`'s output, but is faster to compute."""
    name_field, size_field = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(name_field) + sum(size_field))
    return b"".join((name_field, _BLANK[len(name_field) : 124], size_field, _BLANK[135:148], checksum, _BLANK[154:]))


class TarWriter:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self._name = file, name
        self._sha256 = hashlib.sha256()
        self._offset = 0
        self._rows: list[tuple[int, ...]] = []

    @property
    def index(self) -> np.ndarray:
        return np.array(self._rows, INDEX_ROW)

    @property
    def stored_file(self) -> StoredFile:
        return StoredFile(name=self._name, bytes=self._offset, sha256=self._sha256.hexdigest())

    def add(self, key: int, image: RegularImage, label: int, source: str) -> None:
        checksum = xxhash.xxh3_64_intdigest(image.data)
        place = (self._offset + BLOCK, checksum, image.content, 0, len(image.data))
        self._rows.append((*place, label, image.height, image.width, image.encoding))
        self._member(f"{key:09d}.{'jpg' if image.encoding == JPEG else 'png'}", image.data)
        self._member(f"{key:09d}.cls", b"%d" % label)
        self._member(f"{key:09d}.json", json.dumps({"source": source}).encode())

    def _member(self, name: str, data: bytes) -> None:
        self.write(b"".join((member_header(name, len(data)), data, bytes(-len(data) % BLOCK))))

    def write(self, blocks: bytes) -> None:
        self._sha256.update(blocks)
        self._offset += self._file.write(blocks)


@contextmanager
def tar_writer(path: Path) -> Iterator[TarWriter]:
    with saving(path) as temporary, temporary.open("wb") as file:
        writer = TarWriter(file, path.name)
        yield writer
        writer.write(bytes(2 * BLOCK))
