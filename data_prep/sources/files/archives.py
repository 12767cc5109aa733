"""Reads images from tar and zip archives. Nothing is extracted, so a member's name is never used as a path on disk."""

import errno
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.data_prep.images.decode import MAX_FILE_BYTES, BadImage
from longtail.data_prep.sources.catalog import Item, Origin, file_stamp, item_of_bytes
from longtail.data_prep.storage.buckets import open_for_jumps

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
MAX_MEMBERS = 20_000_000
MAX_RATIO = 100  # Images hardly compress, and label files compress 5 to 30 times.
SMALL_ARCHIVE_BYTES = 32 << 20
MAX_HEADER_BYTES = 1 << 20
TOO_LARGE = f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB"

Member = tuple[tarfile.TarInfo, Callable[[], bytes]]


class Archive(Origin):
    """A tar archive, which is read in one pass.

    `key` is applied both to the requested paths and to the archive's member names. They match if their keys are equal.
    """

    def __init__(self, path: Path, key: Callable[[str], str], nested: bool = False) -> None:
        self.path, self.key, self.nested, self.version = path, key, nested, file_stamp(path)

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        wanted = defaultdict(list)
        for position, source in sources.items():
            wanted[self.key(source)].append(position)
        for member, read in members(self.path, self.nested):
            if positions := wanted.pop(self.key(member.name), None):
                if member.size > MAX_FILE_BYTES or not member.isfile():
                    reason = TOO_LARGE if member.isfile() else "a link, which is not followed inside an archive"
                    yield from (refused_item(position, reason) for position in positions)
                else:
                    data = read()
                    yield from (item_of_bytes(position, data) for position in positions)
        for positions in wanted.values():
            yield from (refused_item(position, f"not in {self.path.name}") for position in positions)


class Zip(Origin):
    def __init__(self, path: Path) -> None:
        self.path, self.version = path, file_stamp(path)
        with _reporting_damage(path):
            try:
                self._zip = zipfile.ZipFile(
                    open_for_jumps(path) if is_remote(path) else path, metadata_encoding="utf-8"
                )
            except UnicodeDecodeError:
                raise UserError(f"The names in {path} are not UTF-8. Unpack it, and shard the folder.") from None
        files = [file for file in self._zip.infolist() if not file.filename.endswith(("/", "\\"))]
        _check_limits(path, path.stat().st_size, len(files), sum(file.file_size for file in files))
        # Only stored and deflated members are accepted, because for other compression methods zipfile can decompress
        # far more than a member's declared size.
        if any(file.flag_bits & 1 or file.compress_type not in (0, zipfile.ZIP_DEFLATED) for file in files):
            raise UserError(f"{path} has a password or an unusual compression. Unpack it, and shard the folder.")
        self.names, self.files = [file.filename for file in files], {clean_path(file.filename): file for file in files}

    def read(self, name: str) -> bytes:
        with _reporting_damage(self.path), self._zip.open(self.files[name]) as file:
            return file.read(self.files[name].file_size + 1)

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            if source not in self.files:
                yield refused_item(position, f"not in {self.path.name}")
            elif self.files[source].file_size > MAX_FILE_BYTES:
                yield refused_item(position, TOO_LARGE)
            else:
                try:
                    yield item_of_bytes(position, self.read(source))
                except UserError:
                    yield refused_item(position, f"damaged in {self.path.name}")


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and not path.name.lower().endswith(".json.tar.gz")


def members(path: Path, nested: bool = False) -> Iterator[Member]:
    """Yield each file or link in a tar, with a function that reads it.

    With `nested`, a tar inside the tar is replaced by its own files.
    """
    packed_size = path.stat().st_size
    with (
        _reporting_damage(path),
        path.open("rb") as packed,
        tarfile.open(fileobj=packed, tarinfo=_BoundedHeader) as archive,
    ):
        for count, member in enumerate(_headers(archive), start=1):
            _check_limits(path, packed_size, count, member.offset_data + member.size)
            _check_limits(path, packed.tell(), count, member.offset)
            if nested and member.isfile() and member.name.endswith(".tar"):
                with tarfile.open(fileobj=archive.extractfile(member), mode="r:", tarinfo=_BoundedHeader) as inner:
                    yield from ((file, partial(_read, path, inner, file)) for file in _headers(inner) if file.isfile())
            elif member.isfile() or member.islnk() or member.issym():
                yield member, partial(_read, path, archive, member)


def clean_path(written: str) -> str:
    return posixpath.normpath(written.strip().replace("\\", "/"))


def refused_item(position: int, reason: str) -> Item:
    """Return an item that fails to load with `reason`, so that sharding rejects it as a bad image."""
    return Item(position, partial(_refuse, reason))


class _BoundedHeader(tarfile.TarInfo):
    """Limits the size of long names and extended headers, which tarfile would read whole however large they are."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        extended = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")
        if self.size < 0 or (self.type in extended and self.size > MAX_HEADER_BYTES):
            raise tarfile.ReadError
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_limits(path: Path, packed_size: int, files: int, unpacked_size: int) -> None:
    if files > MAX_MEMBERS or unpacked_size > max(SMALL_ARCHIVE_BYTES, MAX_RATIO * packed_size):
        raise UserError(
            f"{path} is over the limit for an archive: {MAX_MEMBERS:,} files that unpack to {MAX_RATIO} times its "
            "size. Unless it is cut short or you distrust it, unpack it."
        )


def _headers(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while member := archive.next():
        vars(archive)["members"].clear()  # Otherwise tarfile keeps every header of a 120 GB archive in memory.
        yield member


def _read(path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    with _reporting_damage(path):
        return cast(IO[bytes], archive.extractfile(member)).read()


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    damage = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)
    try:
        yield
    except (*damage, NotImplementedError, RecursionError, UnicodeDecodeError, OSError) as error:
        # A real I/O error means that the disk failed. The archive itself may be fine, so do not report it as damaged.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise UserError(f"{path} is cut short, damaged or not an archive. Download or copy it again.") from None


def _refuse(reason: str) -> bytes:
    raise BadImage(reason)
