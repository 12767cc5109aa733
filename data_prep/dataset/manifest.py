"""The stored format of a shard set: `manifest.json` and each split's index."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, StringConstraints, ValidationError

from longtail.common.errors import UserError
from longtail.common.files import digest, read_json
from longtail.data_prep.dataset.coarse_labels import CoarseLabels
from longtail.data_prep.dataset.decisions import Decision, class_decisions, follow_classes, pending_for
from longtail.data_prep.dataset.migrations import VERSION, upgrade_manifest
from longtail.data_prep.dataset.taxonomy import Taxonomy

FORMAT = "longtail-shard-set"
MANIFEST = "manifest.json"
WORK_FOLDER = ".sharding"
PLAIN_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}$"

JPEG, PNG, RAW = range(3)
INDEX_ROW = np.dtype(
    [
        ("offset", "<u8"),
        ("checksum", "<u8"),  # A hash of the stored bytes, used to detect corruption.
        ("content", "<u8"),  # A hash of the decoded pixels, used to find identical images.
        ("shard", "<u4"),
        ("length", "<u4"),
        ("label", "<i4"),
        ("height", "<u2"),
        ("width", "<u2"),
        ("encoding", "u1"),
    ]
)

ShardFormat = Literal["wds", "ffcv"]


class StoredFile(BaseModel):
    # Only plain names are allowed, so that a manifest from elsewhere cannot point outside its folder.
    name: Annotated[str, StringConstraints(pattern=PLAIN_NAME)]
    bytes: int
    sha256: str


class SplitRecord(BaseModel):
    """What the manifest says about one split."""

    images: int
    counts: list[int]
    fingerprint: str
    longest_side: int
    short_side: int
    job: str  # A hash of the sources and options. A rerun compares it to see whether the split is already done.
    index: StoredFile
    sources: StoredFile
    shards: list[StoredFile]
    signatures: StoredFile | None = None  # Without this file, perceptual hashes are computed when needed.
    ids: StoredFile | None = None
    groups: StoredFile | None = None
    group_kinds: list[str] = []  # The column names of the `groups` file, such as "patient".

    @property
    def files(self) -> list[StoredFile]:
        files = (self.index, self.sources, self.signatures, self.ids, self.groups, *self.shards)
        return [file for file in files if file]


class Reject(BaseModel):
    """An image that could not be used, and the reason."""

    source: str
    reason: str


class Duplicate(BaseModel):
    """A record of identical images that appear in different splits or with different labels."""

    reason: str
    copies: int
    sources: list[str]


class Relabelled(BaseModel):
    source: str
    old_label: str
    label: str


class Decoding(BaseModel, frozen=True):
    """The settings for decoding image files. Derived sets and trained models inherit them from their shard set."""

    colour_profiles: bool = True  # If true, an embedded ICC profile is applied to give sRGB.
    first_page: bool = False  # If true, the first page of a multi-page TIFF is used. Otherwise the file is rejected.
    # The library that shrinks JPEGs. torch and Pillow give slightly different pixels. Sets of format 3 or older used
    # Pillow.
    resizer: Literal["torch", "pillow"] = "torch"
    box_margin: float | None = None  # This is the margin around each box, or None if the images are not crops.


class Manifest(BaseModel):
    """The contents of `manifest.json`."""

    format: str = FORMAT
    version: int = VERSION
    storage: ShardFormat = "wds"
    dataset: str | None = None
    differences: list[str] = []
    classes: list[str] = []
    taxonomy: Taxonomy | None = None
    splits: dict[str, SplitRecord] = {}
    rejected: list[Reject] = []
    duplicates: list[Duplicate] = []
    relabelled: list[Relabelled] = []  # The images whose label changed in the last update of the set.
    decisions: list[Decision] = []
    passed_over: int = 0
    # True if all of `val` was held out by `longtail shard`, and not listed by the user.
    automatic_holdout: bool = False
    # Whether files with similar names, such as `10_left.jpg` and `10_right.jpg`, are kept in one split. `--group-column
    # none` turns this off, also for images that are added later.
    name_families: bool = True
    # The pixel value that was mapped to 255 when images of more than 8 bits were converted. It is None if the set has
    # no such images, and PER_FILE if each image was scaled by its own range.
    white_level: int | None = None
    decoding: Decoding = Decoding()
    first_fingerprint: str = ""  # The fingerprint of the original set that this one was derived from, if recorded.

    @property
    def lineage(self) -> str:
        """An id that this set shares with every set derived from it by adding, correcting or shrinking images."""
        return self.first_fingerprint or self.fingerprint

    @property
    def fingerprint(self) -> str:
        return digest({name: split.fingerprint for name, split in self.splits.items()})

    @property
    def files(self) -> list[StoredFile]:
        return [file for split in self.splits.values() for file in split.files]

    @property
    def class_decision_keys(self) -> list[str]:
        """The keys of all class renames, merges and removals so far. A model stores them for `class_map`."""
        return [decision.key for decision in class_decisions(self.decisions)]

    def coarse_labels(self, *splits: str) -> CoarseLabels:
        """Return the coarse labels of a model that trains on these splits."""
        counts = np.sum([self.splits[name].counts for name in splits], axis=0)
        return CoarseLabels(self.taxonomy, self.classes, counts)

    def class_map(self, names: Sequence[str], applied: Collection[str] | None = None) -> list[str | None]:
        """Return the current name of each class of an older model, or None if the class was removed.

        Classes that were merged get the same name. A name that the set never had is returned unchanged.

        Args:
            names: All the classes of the model.
            applied: The `class_decision_keys` of the set that trained the model, if the model recorded them.
        """
        return follow_classes(names, pending_for(names, self.decisions, self.classes, applied))

    def current_names(self, names: Sequence[str], applied: Collection[str] | None = None) -> list[str]:
        """Like `class_map`, but never give two old classes the same new name.

        Each current class can then be initialised from the weights of at most one old class.
        """
        positions = {name: at for at, name in enumerate(names)}
        for change in pending_for(names, self.decisions, self.classes, applied):
            if change.old in positions and change.new is not None and change.new not in positions:
                positions[change.new] = positions.pop(change.old)
            elif change.old in positions and change.old in self.classes:
                # This class was merged or removed, and a new class has reused its name. Change the old name so that the
                # two do not match.
                positions[f"{change.old} (former)"] = positions.pop(change.old)
        changed = {at: name for name, at in positions.items()}
        return [changed.get(at, name) for at, name in enumerate(names)]


def parse_manifest(stored: object, where: str) -> Manifest:
    """Validate a manifest of any released format. `where` names the set in an error."""
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise UserError(f"{where} is not a shard set: its {MANIFEST} was not written by longtail.")
    try:
        return Manifest.model_validate(upgrade_manifest(stored, where))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UserError(f"The {MANIFEST} of {where} is damaged at {key}: {first['msg']}") from None


def read_manifest(folder: Path) -> Manifest:
    if (folder / MANIFEST).is_file():
        return parse_manifest(read_json(folder / MANIFEST), str(folder))
    if (folder / WORK_FOLDER).is_dir():
        raise UserError(f"{folder} is an unfinished shard set. Run its `longtail shard` command again to finish it.")
    if any(folder.glob("*.sources.jsonl")):
        raise UserError(f"{folder} has lost its {MANIFEST}. Mend it with the `longtail shard` command that made it.")
    if not folder.exists():
        raise UserError(f"{folder} does not exist. Give the folder that `longtail shard` wrote.")
    raise UserError(f"{folder} is not a shard set. Make one from it with: longtail shard {folder} --out SET")
