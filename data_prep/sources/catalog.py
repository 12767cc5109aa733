"""What every reader takes and gives: the user's options, and a list of labelled images with their origins."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.data_prep.dataset.manifest import Corrected, Manifest, Reject, Relabelled, Renamed
from longtail.data_prep.images.decode import read_image_file
from longtail.data_prep.storage.buckets import in_store, object_stamp, path_at

NONE = "none"  # as --split-column or --group-column: there is no such column
_COLUMNS = ("path_column", "label_column", "split_column", "group_column")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class GroupId(NamedTuple):
    """One of an image's groups, as it is matched across tables and sets."""

    kind: str  # such as "patient", from the column's title
    value: str | int  # the cell, or the hash that a shard set holds in its place
    is_sure: bool = True  # false if its own table leaves open whether the column is a group


class CatalogEntry(NamedTuple):
    source: str
    label: int | str  # a class id, or a class name
    split: str | None  # None leaves the choice to the holdout
    origin: "Origin"
    group: str | None = None  # entries with one value stay on one side of a holdout
    ids: tuple[GroupId, ...] = ()


class Stored(NamedTuple):
    """What a shard set already knows of one of its images."""

    height: int
    width: int
    content: int
    signature: bytes  # empty if the set has none


class Item(NamedTuple):
    """An entry on its way to a shard. It is pickled for a worker."""

    position: int
    load: Callable[[], bytes]
    bytes_held: int = 0
    stored: Stored | None = None
    is_remote: bool = False  # loading it waits for a store


class Origin(ABC):
    manifest: Manifest | None = None  # of the shard set that holds its images, if one does
    version = ""  # of the file that holds them

    def stamp(self, source: str) -> str:
        """Something that changes when the image does, found without reading it."""
        return self.version

    @abstractmethod
    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        """Each of `sources` (keyed by position) once, in the order given unless only another can be read quickly."""


class LocalFiles(Origin):
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self.locate = locate

    def stamp(self, source: str) -> str:
        return file_stamp(self.locate(source))

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield Item(position, partial(read_image_file, self.locate(source)))


class Held(Origin):
    """Images that another library or set hands over one at a time."""

    def __init__(self, read: Callable[[str], bytes], version: str) -> None:
        self.read, self.version = read, version

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield item_of_bytes(position, self.read(source))


@dataclass
class Catalog:
    entries: list[CatalogEntry]
    names: dict[int, str] = field(default_factory=dict)  # of class ids
    empty_classes: Sequence[str] = ()
    dataset: str | None = None
    short_side: int = 512  # the default for this source
    passed_over: int = 0
    rejected: list[Reject] = field(default_factory=list)  # such as an image with no label, or with several
    rejected_earlier: list[Reject] = field(default_factory=list)
    sets: list[Manifest] = field(default_factory=list)  # of the shard sets among the sources
    renamed: list[Renamed] = field(default_factory=list)  # these two are as in a manifest
    corrected: list[Corrected] = field(default_factory=list)
    relabelled: list[Relabelled] = field(default_factory=list)  # by this command's --corrections
    published_ids: bool = False  # other label files may give these classes by their ids alone
    reading: dict[str, str] = field(default_factory=dict)  # where the images, labels, splits and groups were found
    notes: list[str] = field(default_factory=list)  # what else the user should know of the reading
    label_option: str | None = None  # the option that would confirm the labels, if they were inferred
    labels_from: Literal["title", "column", "folders"] = "title"  # "column" is one whose title says nothing
    label_fault: UserError | None = None  # why a table that was read all the same gave no labels

    def name_of(self, label: int | str) -> str:
        return label if isinstance(label, str) else self.names.get(label, str(label))


def item_of_bytes(position: int, data: bytes) -> Item:
    return Item(position, partial(bytes, data), len(data))


def file_stamp(path: Path) -> str:
    try:
        if is_remote(path):
            system, name = in_store(path)
            return object_stamp(system.info(name))
        status = path.stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_mode}"


def split_name(written: str) -> str:
    name = written.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,49}", name):
        raise UserError(f"'{written}' cannot name a split. Use train, val, test, or up to 50 letters, digits, - and _.")
    return SPLIT_NAMES.get(name, name)


@dataclass
class ReadOptions:
    root: Path | None = None
    split: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    query: str | None = None
    class_depth: int | None = None
    corrections: Path | None = None
    keep_case: bool = False
    used: set[str] = field(default_factory=set, compare=False)  # readers add each option that had an effect

    def __post_init__(self) -> None:
        """Python callers may give a path as text, and a column as a number."""
        self.root = None if self.root is None else path_at(self.root, "--root")
        for name in _COLUMNS:
            if (column := getattr(self, name)) is not None:
                setattr(self, name, str(column))

    def titles(self) -> list[str]:
        """The columns that the user has named by title."""
        return [title for name in _COLUMNS if (title := getattr(self, name) or NONE) != NONE and not title.isdecimal()]

    def unused(self) -> list[str]:
        names = ("root", *_COLUMNS, "class_depth", "query")
        return [f"--{n.replace('_', '-')}" for n in names if getattr(self, n) is not None and n not in self.used]
