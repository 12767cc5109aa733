"""The types that all source readers share: the user's options, and the resulting catalog of labelled images."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from longtail.common.errors import UserError
from longtail.common.files import is_remote
from longtail.data_prep.dataset.decisions import Decision
from longtail.data_prep.dataset.manifest import Manifest, Reject, Relabelled
from longtail.data_prep.images.boxes import Box
from longtail.data_prep.images.circumstances import UNKNOWN_CIRCUMSTANCES, Circumstances
from longtail.data_prep.images.decode import read_image_file
from longtail.data_prep.storage.buckets import path_at, remote_stamp

if TYPE_CHECKING:
    from longtail.data_prep.sources.box_files import BoxFile
    from longtail.data_prep.sources.tables.context_columns import ContextTitles
    from longtail.data_prep.sources.tables.table import Table

NONE = "none"  # As the value of --split-column or --group-column, it means "no such column".
_COLUMNS = ("path_column", "label_column", "split_column", "group_column")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class GroupId(NamedTuple):
    """The id of a group that an image belongs to, such as a patient. It is comparable across tables and sets."""

    kind: str  # The kind of group, taken from the column's title. `patient_id` gives "patient".
    value: str | int  # The id as the table writes it, or its hash if it comes from a shard set.
    is_sure: bool = True  # False if it is unclear whether the column really holds group ids.


class CatalogEntry(NamedTuple):
    """One labelled image. `source` is its name (usually a relative path) in the folder or archive `origin`."""

    source: str
    label: int | str  # This is a class id or a class name.
    split: str | None  # If None, the image is later assigned to `train` or `val` automatically.
    origin: "Origin"
    group: str | None = None  # Entries with the same group stay in the same split.
    ids: tuple[GroupId, ...] = ()
    given_label: str | None = None  # The label as the source wrote it. Set only if it is a former class name.
    # For labels saved by a review page: the file hashes of the reviewed images. This image's hash must be among them,
    # or else its file has changed since the review.
    reviewed_ids: frozenset[int] = frozenset()
    box: Box | None = None  # If there is one, the image is this box's crop of the file.
    circumstances: Circumstances = UNKNOWN_CIRCUMSTANCES  # These are read only for `eval`, and are never stored.


class Stored(NamedTuple):
    """The size and hashes of an image, as an existing shard set has stored them."""

    height: int
    width: int
    content: int
    signature: bytes  # The perceptual hash, which is empty if the set stores none.
    image_id: int


class Item(NamedTuple):
    """One image for a sharding worker to load. It must be picklable."""

    position: int
    load: Callable[[], bytes]
    bytes_held: int = 0
    stored: Stored | None = None
    is_remote: bool = False  # True if `load` makes a network request.


class Origin(ABC):
    """A place that images are read from, such as a folder, an archive or a shard set."""

    manifest: Manifest | None = None  # This is set if the images come from a shard set.
    version = ""  # This changes when the file that holds the images changes.

    def stamp(self, source: str) -> str:
        """Return a string that changes when the image changes, without reading the image."""
        return self.version

    @abstractmethod
    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        """Yield an `Item` for each image in `sources`, which maps positions in the catalog to image names.

        Items come in the order given, unless another order is much faster to read, as it is for a tar.
        """


class LocalFiles(Origin):
    def __init__(self, locate: Callable[[str], Path]) -> None:
        self.locate = locate

    def stamp(self, source: str) -> str:
        return file_stamp(self.locate(source))

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield Item(position, partial(read_image_file, self.locate(source)))


class Held(Origin):
    """Images that a function returns one at a time, such as those of a torchvision dataset."""

    def __init__(self, read: Callable[[str], bytes], version: str) -> None:
        self.read, self.version = read, version

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        for position, source in sources.items():
            yield item_of_bytes(position, self.read(source))


@dataclass
class Catalog:
    """The labelled images that a source holds, and a description of how the source was read."""

    entries: list[CatalogEntry]
    names: dict[int, str] = field(default_factory=dict)  # This maps class ids to names.
    empty_classes: Sequence[str] = ()
    dataset: str | None = None
    short_side: int = 512  # This is the default of --short-side for this source.
    passed_over: int = 0
    rejected: list[Reject] = field(default_factory=list)  # The images that have no label, or several.
    rejected_earlier: list[Reject] = field(default_factory=list)
    sets: list[Manifest] = field(default_factory=list)  # The manifests of the inputs that are shard sets.
    decisions: list[Decision] = field(default_factory=list)  # Users' corrections, as in `Manifest.decisions`.
    relabelled: list[Relabelled] = field(default_factory=list)  # The images that --corrections relabelled.
    published_ids: bool = False  # True if other label files may refer to these classes by id alone.
    # For the printed summary: where the "images", "labels", "splits" and "groups" were found.
    reading: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # Remarks that are printed below the summary of the source.
    # If the labels' location was guessed, the command-line option that would confirm it.
    label_option: str | None = None
    # Where the labels came from: a column with a title such as `label` or `class` ("title"), some other column
    # ("column"), or folder names ("folders").
    labels_from: Literal["title", "column", "folders"] = "title"
    # If a table gave only splits and groups, this error explains why it gave no labels.
    label_fault: UserError | None = None
    categories: "Table | None" = None  # Each class's genus, family and so on, if the source lists them.

    def name_of(self, label: int | str) -> str:
        return label if isinstance(label, str) else self.names.get(label, str(label))


def item_of_bytes(position: int, data: bytes) -> Item:
    return Item(position, partial(bytes, data), len(data))


def file_stamp(path: Path) -> str:
    """Return a string that changes when the file does, or "missing" if there is no such file."""
    if is_remote(path):
        return remote_stamp(path)
    try:
        status = path.stat()
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_mode}"


def split_name(written: str) -> str:
    """Return the standard name of a split, such as `val` for `Validation`."""
    name = written.strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,49}", name):
        raise UserError(f"'{written}' cannot name a split. Use train, val, test, or up to 50 letters, digits, - and _.")
    return SPLIT_NAMES.get(name, name)


@dataclass
class ReadOptions:
    """The options that say how to read a source. `longtail.shard` documents them."""

    root: Path | None = None
    split: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_option: str = "--group-column"  # The command-line name of `group_column`, for error messages.
    query: str | None = None
    class_depth: int | None = None
    corrections: Path | None = None
    keep_case: bool = False
    box_file: "BoxFile | None" = None
    context: "ContextTitles | None" = None  # With --context, places, dates and sites are read from such columns.
    # Class names that count as labels even if they look like missing values, such as `NA`.
    known_classes: set[str] = field(default_factory=set, compare=False)
    used: set[str] = field(default_factory=set, compare=False)  # The readers add each option that had an effect.

    def __post_init__(self) -> None:
        """Convert what Python callers may pass: a path as a string, or a column as a number."""
        self.root = None if self.root is None else path_at(self.root, "--root")
        for name in _COLUMNS:
            if (column := getattr(self, name)) is not None:
                setattr(self, name, str(column))

    def titles(self) -> list[str]:
        """Return the column titles that the user gave in options such as --label-column."""
        return [title for name in _COLUMNS if (title := getattr(self, name) or NONE) != NONE and not title.isdecimal()]

    def unused(self) -> list[str]:
        names = ("root", *_COLUMNS, "class_depth", "query")
        return [f"--{n.replace('_', '-')}" for n in names if getattr(self, n) is not None and n not in self.used]
