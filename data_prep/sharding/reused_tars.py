"""Reusing the tars of an existing shard set. A tar is copied or linked whole if none of its images changes."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from longtail.common.files import file_sha256, is_remote
from longtail.data_prep.dataset.shard_set import damaged
from longtail.data_prep.sharding.chunks import FACTS, Tar
from longtail.data_prep.sources.catalog import CatalogEntry
from longtail.data_prep.sources.packaged.stored import StoredSplit
from longtail.data_prep.storage.buckets import copy_within_store, on_disk, saving, sha256_of, share_store


def unchanged_tars(entries: Sequence[CatalogEntry], short_side: int, out: Path) -> list[Tar]:
    """Return the source sets' tars whose images are all among `entries`, with the same split, class id and size."""
    # For each stored split, one row per image: (index in `entries`, new class id).
    found: dict[StoredSplit, np.ndarray] = {}
    for position, entry in enumerate(entries):
        if isinstance(origin := entry.origin, StoredSplit) and entry.split == origin.split.name:
            if origin not in found:
                found[origin] = np.full((len(origin.split), 2), -1)
            found[origin][origin.rows[entry.source]] = position, entry.label
    return [tar for origin, now in found.items() for tar in _unchanged(origin, now, short_side, out)]


def _unchanged(origin: StoredSplit, now: np.ndarray, short_side: int, out: Path) -> list[Tar]:
    split, index, (positions, labels) = origin.split, origin.split.index, now.T
    # A split without signatures (perceptual hashes) is from format 1, and its images may still contain metadata to
    # strip.
    if origin.manifest.storage != "wds" or not split.record.signatures:
        return []
    is_same = labels == index["label"]
    if short_side:
        is_same &= np.minimum(index["height"], index["width"]) <= short_side
    facts = np.zeros(len(index), FACTS)
    facts["id"], facts["signature"], facts["peak"] = split.ids(), split.signatures(), -1
    sizes = np.bincount(index["shard"], minlength=len(split.shards))
    rows_of = np.split(np.lexsort((index["offset"], index["shard"])), sizes.cumsum()[:-1])
    index = index.copy()
    index["shard"] = 0  # Each `Tar` has its own index, in which the tar number is always 0.
    return [
        Tar(split.name, path, file, positions[rows], index[rows], facts[rows])
        for path, file, rows in zip(origin.tars_for(out), split.record.shards, rows_of, strict=True)
        if len(rows) and is_same[rows].all()
    ]


def take_over(tar: Tar, target: Path) -> None:
    """Copy an existing set's tar to `target`, using a hard link or a server-side copy where possible."""
    if share_store(tar.path, target):
        copy_within_store(tar.path, target)
        if sha256_of(target) != tar.file.sha256:
            raise damaged(tar.path)
        return
    with on_disk(tar.path) as path:
        if file_sha256(path) != tar.file.sha256:
            raise damaged(tar.path)
        if is_remote(target) or not _link(path, target):
            with saving(target) as temporary:
                shutil.copyfile(path, temporary)


def _link(path: Path, target: Path) -> bool:
    target.unlink(missing_ok=True)
    try:
        os.link(path, target)
    except OSError:  # The target is on another disk, or the disk has no hard links.
        return False
    return True
