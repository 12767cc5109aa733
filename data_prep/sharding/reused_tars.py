"""Reusing the tars of a source set. A tar whose images all stay as they are goes into the new set unchanged."""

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
    found: dict[StoredSplit, np.ndarray] = {}  # Each row has the image's position among the entries, and its new label.
    for position, entry in enumerate(entries):
        if isinstance(origin := entry.origin, StoredSplit) and entry.split == origin.split.name:
            if origin not in found:
                found[origin] = np.full((len(origin.split), 2), -1)
            found[origin][origin.rows[entry.source]] = position, entry.label
    return [tar for origin, now in found.items() for tar in _unchanged(origin, now, short_side, out)]


def _unchanged(origin: StoredSplit, now: np.ndarray, short_side: int, out: Path) -> list[Tar]:
    split, index, (positions, labels) = origin.split, origin.split.index, now.T
    # Images without signatures are from format 1, and may hold metadata that has to be stripped.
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
    index["shard"] = 0  # The index of a `Tar` always refers to that one tar.
    return [
        Tar(split.name, path, file, positions[rows], index[rows], facts[rows])
        for path, file, rows in zip(origin.tars_for(out), split.record.shards, rows_of, strict=True)
        if len(rows) and is_same[rows].all()
    ]


def take_over(tar: Tar, target: Path) -> None:
    """Put an old tar at `target`, if possible by a hard link or a copy within its object store."""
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
