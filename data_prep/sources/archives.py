"""Images read from tar archives in one pass. Nothing is ever unpacked, so a member's name is only a name."""

import gzip
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, cast

from longtail.common.errors import UserError
from longtail.data_prep.images import MAX_FILE_BYTES, BadImage
from longtail.data_prep.sources.catalog import Item, Origin, file_stamp, item_of_bytes

Member = tuple[tarfile.TarInfo, Callable[[], bytes]]


class Archive(Origin):
    """`key` gives the part that a listed path and the archive's own name for it have in common."""

    def __init__(self, path: Path, key: Callable[[str], str], nested: bool = False) -> None:
        self.path, self.key, self.nested = path, key, nested
        self._stamp = file_stamp(path)

    def stamp(self, source: str) -> str:
        return self._stamp

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        wanted = defaultdict(list)
        for position, source in sources.items():
            wanted[self.key(source)].append(position)
        for member, read in members(self.path, self.nested):
            if positions := wanted.pop(self.key(member.name), None):
                if member.size > MAX_FILE_BYTES:
                    yield from (
                        Item(position, partial(_refuse, "larger than the limit of 1 GiB")) for position in positions
                    )
                else:
                    data = read()
                    yield from (item_of_bytes(position, data) for position in positions)
        for positions in wanted.values():
            yield from (Item(position, partial(_refuse, f"not in {self.path.name}")) for position in positions)


def members(path: Path, nested: bool = False) -> Iterator[Member]:
    """Each file in the archive and a function that reads it. With `nested`, the files of the tars in it instead."""
    with _naming(path), tarfile.open(path) as archive:
        for member in _files(archive):
            if nested and member.name.endswith(".tar"):
                with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as inner:
                    yield from ((file, partial(_read, path, inner, file)) for file in _files(inner))
            else:
                yield member, partial(_read, path, archive, member)


def _files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        vars(archive)["members"].clear()  # or tarfile keeps every header of a 120 GB archive
        if member.isfile():
            yield member


def _read(path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    with _naming(path):
        return cast(IO[bytes], archive.extractfile(member)).read()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is cut short, damaged or not a tar archive. Download or copy it again.") from None


def _refuse(reason: str) -> bytes:
    raise BadImage(reason)
