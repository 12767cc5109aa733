"""A common interface, called a *place*, to a local folder, a folder in an object store, or an archive.

A place lists its images and other files by their relative paths.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.data_prep.images.decode import SUFFIXES, is_image_file
from longtail.data_prep.sources.catalog import LocalFiles, Origin, file_stamp
from longtail.data_prep.sources.files.archives import ARCHIVE_SUFFIXES, Archive, Zip, clean_path, is_archive, members
from longtail.data_prep.sources.files.objects import Objects, possible_keys, spellings_of
from longtail.data_prep.storage.buckets import is_folder, map_over, object_stamp, remote_stamp
from longtail.data_prep.storage.storage import Storage

SEPARATED_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
JSON_SUFFIXES = (".json", ".json.tar.gz", ".jsonl", ".ndjson")
LABEL_SUFFIXES = (*SEPARATED_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".txt", ".lst", ".list", ".parquet")
MAX_ANNOTATION_BYTES = 2 << 30
_CLUTTER = re.compile("[^a-z]*[A-Z][^a-z]*|(?i:readme|licen[sc]e|icon)")  # macOS writes a file called `Icon`.
SAMPLE_LABEL_SUFFIXES = (".cls", ".cls2")
SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"}
MAX_DEPTH = 64
MOST_LOOKUPS = 5000  # After this many requests for single objects, it is cheaper to list the whole folder.


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_NAMES


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


class ImageWalk:
    """Finds the images below a folder, in order of name."""

    def takes(self, path: Path, is_dir: bool) -> bool:
        return not _is_hidden(path.name) and (is_dir or is_image_file(path))

    def images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        if folder.is_symlink() and any(place.resolve().is_relative_to(folder.resolve()) for place in above):
            raise UserError(f"{folder} links back to a folder above it. Remove the link.")
        if len(above) > MAX_DEPTH:
            raise UserError(f"{folder} is more than {MAX_DEPTH} folders deep.")
        for is_dir, name in sorted((child.is_dir(), child.name) for child in os.scandir(folder)):
            if self.takes(path := folder / name, is_dir):
                yield from self.images(path, (*above, folder)) if is_dir else [path]


@dataclass
class Listing:
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    hidden: int = 0


@dataclass
class Folder(ImageWalk):
    """A local folder of images.

    Set `searched` if the folder is only searched for images that a label file lists. Unreadable subfolders are then
    skipped without an error.
    """

    def __init__(self, path: Path, leave_out: Path, searched: bool = False) -> None:
        self.path, self.origin = path, LocalFiles(self._file)
        self._leave_out, self._searched, self._found = _is_on_disk(leave_out) and leave_out, searched, Listing()

    @cached_property
    def listing(self) -> Listing:
        return replace(self._found, images=list(map(self._relative, self.images(self.path))))

    def takes(self, path: Path, is_dir: bool) -> bool:
        if _is_hidden(path.name):
            self._found.hidden += 1
            return False
        if is_dir:
            is_out = self._leave_out and path.samefile(self._leave_out)
            if not is_out:
                self._found.folders.append(self._relative(path))
            return not is_out
        if self._searched:
            return is_image_name(path.name)
        if not (is_image := path.suffix.lower() not in LABEL_SUFFIXES and is_image_file(path)):
            self._found.others.append(self._relative(path))
        return is_image

    def images(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        ignored = (OSError, UserError) if self._searched else ()
        with suppress(*ignored):
            yield from super().images(folder, above)

    def has(self, name: str) -> bool:
        return os.path.isfile(self._file(name))  # noqa: PTH113 (Path.is_file raises on a long name)

    def read(self, name: str) -> bytes:
        return read_bytes(self.path / name)

    def _file(self, name: str) -> Path:
        spellings = [] if name.isascii() else spellings_of(name)
        return self.path / next((own for own in spellings if file_stamp(self.path / own) != "missing"), name)

    def _relative(self, path: Path) -> str:
        return "/".join(path.parts[len(self.path.parts) :])


def _is_on_disk(path: Path) -> bool:
    return not is_remote(path) and path.exists()


class Bucket:
    """A folder of images in an object store.

    Set `searched` if the folder is only searched for images that a label file lists. It may then be huge, so it is
    listed only when necessary.
    """

    def __init__(self, path: Path, leave_out: Path, searched: bool = False) -> None:
        self.path, self._leave_out, self._searched = path, str(leave_out), searched
        self._storage = Storage(path)
        self._stamps: dict[str, str] = {}
        self._looked_up: dict[str, str] = {}
        self.origin = Objects(path, self._stamp)

    @cached_property
    def listing(self) -> Listing:
        listing, level = Listing(), [""]
        while level:
            if level[0].count("/") > MAX_DEPTH:
                raise UserError(f"{self.path / level[0]} is more than {MAX_DEPTH} folders deep.")
            parts = map_over(self.path, self._list, level)
            listing.images += [name for part in parts for name in part.images]
            listing.others += [name for part in parts for name in part.others]
            listing.folders += (level := [name for part in parts for name in part.folders])
            listing.hidden += sum(part.hidden for part in parts)
        for names in (listing.images, listing.others):  # This is the order in which a local folder lists them.
            names.sort(key=lambda name: name.rpartition("/")[0].split("/"))
        return listing

    def _list(self, folder: str) -> Listing:
        listing = Listing()
        for own, info in sorted(self._storage.list(folder).items()):
            name = f"{folder}/{own}".strip("/")
            if _is_hidden(own.rstrip("/")):
                listing.hidden += 1
            elif own.endswith("/"):
                if f"{str(self.path).rstrip('/')}/{name}" != self._leave_out:
                    listing.folders.append(name)
            else:
                self._stamps[name] = object_stamp(info)
                may_be_image = not (self._searched or own.lower().endswith(LABEL_SUFFIXES + ARCHIVE_SUFFIXES))
                is_image = is_image_name(own) or (may_be_image and is_image_file(self.path / name))
                (listing.images if is_image else listing.others).append(name)
        return listing

    def has(self, name: str) -> bool:
        return self._stamp(name) != "missing"

    def _stamp(self, name: str) -> str:
        """Return a string that changes when the object `name` changes, or "missing" if it does not exist.

        The first MOST_LOOKUPS calls each make a request. After that, the whole folder is listed once, which is cheaper.
        """
        if name not in self._looked_up:
            is_listed = "listing" in vars(self) or (len(self._looked_up) >= MOST_LOOKUPS and self.listing)
            if is_listed and not any(map(_is_hidden, name.split("/"))):  # The listing leaves hidden files out.
                return next((self._stamps[key] for key in possible_keys(name) if key in self._stamps), "missing")
            stamps = (remote_stamp(self.path, key) for key in possible_keys(name))
            self._looked_up[name] = next((stamp for stamp in stamps if stamp != "missing"), "missing")
        return self._looked_up[name]

    def read(self, name: str) -> bytes:
        return read_bytes(self.path / name)


class Packed:
    """A zip or tar archive of images.

    A tar has no random access, so its label files are read into memory during the pass that lists its members.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.kept: dict[str, bytes] = {}
        self._zip = Zip(path) if path.suffix.lower() == ".zip" else None
        self.origin: Origin = self._zip or Archive(path, key=clean_path)
        self.names = self._zip.names if self._zip else list(self._tar_names())

    def _tar_names(self) -> Iterator[str]:
        kept_bytes = 0
        for member, read in members(self.path):
            if member.isfile() and member.name.lower().endswith(LABEL_SUFFIXES + SAMPLE_LABEL_SUFFIXES):
                check_size(f"The text in {self.path}", kept_bytes := kept_bytes + member.size)
                self.kept[member.name] = read()
            yield member.name

    @cached_property
    def _members(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for member in self.names:
            if clean_path(member) in found:
                raise UserError(f"{self.path} holds {member} twice. Unpack it, and shard the folder.")
            found[clean_path(member)] = member
        return found

    @cached_property
    def listing(self) -> Listing:
        listing, image_folders = Listing(), {name.rpartition("/")[0] for name in self._members if is_image_name(name)}
        for name in sorted(self._members):
            # Reading every file that has no extension would be slow. So such a file is assumed to be an image if its
            # folder contains other images, unless it has a name such as README.
            folder, _, file = name.rpartition("/")
            may_be_image = "." not in file and folder and folder in image_folders and not _CLUTTER.fullmatch(file)
            if any(_is_hidden(part) and part != ".." for part in name.split("/")):
                listing.hidden += 1
            else:
                (listing.images if may_be_image or is_image_name(name) else listing.others).append(name)
        return listing

    def has(self, name: str) -> bool:
        return name in self._members

    def read(self, name: str) -> bytes:
        if self._zip is None:
            return self.kept.get(self._members[name], b"")
        check_size(str(self.path / name), self._zip.files[name].file_size)
        return self._zip.read(name)


Place = Folder | Bucket | Packed


def folder_at(path: Path, leave_out: Path, searched: bool = False) -> Folder | Bucket:
    return (Bucket if is_remote(path) else Folder)(path, leave_out, searched)


def place_at(root: Path, out: Path) -> Place:
    """Return the folder or archive `root`, ready to be searched for the images that a label file lists.

    The output folder `out` is excluded from the search, because it may be inside `root`.
    """
    if is_folder(root):
        return folder_at(root, leave_out=out, searched=True)
    if root.is_file() and is_archive(root):
        return Packed(root)
    raise UserError(f"--root {root} is not a folder or an archive.")


def read_bytes(file: Path) -> bytes:
    """Read a label file, or the JSON file inside a `.json.tar.gz`."""
    if not file.name.lower().endswith(".json.tar.gz"):
        check_size(str(file), file.stat().st_size)
        return file.read_bytes()
    for member, read in members(file):
        if member.isfile() and member.name.endswith(".json") and not Path(member.name).name.startswith("."):
            check_size(str(file), member.size)
            return read()
    raise UserError(f"{file} holds no JSON file.")


def decode(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (CSV UTF-8).") from None


def text_lines(name: str, data: bytes) -> Iterator[str]:
    """Yield the lines with their line endings, decoding them lazily."""
    try:
        yield from io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
    except UnicodeDecodeError:
        decode(name, data)  # This raises an error that names the line.


def check_size(name: str, size: int) -> None:
    if size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{name} is over the limit of {MAX_ANNOTATION_BYTES >> 30} GiB for a label file.")
