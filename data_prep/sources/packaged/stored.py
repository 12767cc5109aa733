"""Reading a shard set as the source of another set."""

from collections import Counter
from collections.abc import Iterator
from functools import cache, partial, reduce
from pathlib import Path

import numpy as np
import xxhash

from longtail.common.files import is_remote
from longtail.data_prep.dataset.manifest import RAW, Manifest
from longtail.data_prep.dataset.shard_set import ShardSet, Split, damaged
from longtail.data_prep.images.decode import encode_png
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, GroupId, Item, Origin, Stored, item_of_bytes
from longtail.data_prep.storage.buckets import is_web, path_at, read_range, share_store


class StoredSplit(Origin):
    """Yields a split's images with their stored sizes and hashes, so that they need not be decoded again."""

    manifest: Manifest

    def __init__(self, shard_set: ShardSet, manifest: Manifest, split: Split, sources: list[str]) -> None:
        self.split, self.manifest, self.version = split, manifest, split.record.fingerprint
        self.rows = {source: row for row, source in enumerate(sources)}
        self.location, self.tars = shard_set.location, split.shards
        if split.absent:
            store = path_at(self.location, "a set that is too large for the cache")
            self.tars = [store / path.name if path in split.absent.paths else path for path in split.shards]

    def tars_for(self, out: Path) -> list[Path]:
        """Return the paths from which to copy this split's tars into the set `out`.

        If `out` is in the same object store as this set, these are the remote paths, so that the store can copy the
        tars itself. Otherwise locally cached tars are used where they exist.
        """
        if is_remote(out) and not is_web(self.location) and share_store(store := path_at(self.location, "a set"), out):
            return [store / path.name for path in self.tars]
        return self.tars

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        split, ids = self.split, self.split.ids()
        signatures = split.signatures() if split.record.signatures else np.empty((len(split), 0))
        for position, source in sources.items():
            row = self.rows[source]
            offset, checksum, content, shard, length, _, height, width, encoding = split.index[row].item()
            stored, tar = Stored(height, width, content, signatures[row].tobytes(), int(ids[row])), self.tars[shard]
            if encoding == RAW:
                yield item_of_bytes(position, encode_png(split.pixels(row)))._replace(stored=stored)
            else:
                yield Item(position, partial(_read, tar, offset, length, checksum), 0, stored, is_remote(tar))


def _read(tar: Path, offset: int, length: int, checksum: int) -> bytes:
    if xxhash.xxh3_64_intdigest(data := read_range(tar, offset, length)) != checksum:
        raise damaged(tar)
    return data


def read_set(shard_set: ShardSet) -> Catalog:
    manifest = shard_set.manifest.model_copy()  # A copy, because --corrections later appends to its decisions.
    entries = []
    for name in manifest.splits:
        split = shard_set.split(name)
        sources = unique_names(split.sources())
        origin = StoredSplit(shard_set, manifest, split, sources)
        rows = zip(sources, split.labels.tolist(), stored_ids(split), strict=True)
        entries += [CatalogEntry(source, label, name, origin, ids=ids) for source, label, ids in rows]
    short_sides = [split.short_side for split in manifest.splits.values()]
    return Catalog(
        entries,
        dict(enumerate(manifest.classes)),
        dataset=manifest.dataset,
        short_side=0 if 0 in short_sides else max(short_sides),
        passed_over=manifest.passed_over,
        rejected_earlier=manifest.rejected,
        sets=[manifest],
        reading={"images": "a shard set", "labels": "its own", "splits": "its own"},
        decisions=manifest.decisions,
    )


def stored_keys(catalog: Catalog) -> ImageKeys:
    """Return the hashes of the images in a catalog that `read_set` made, in the order of its entries."""
    origins = dict.fromkeys(entry.origin for entry in catalog.entries)
    return reduce(ImageKeys.followed_by, (origin.split.keys() for origin in origins if isinstance(origin, StoredSplit)))


def stored_ids(split: Split) -> list[tuple[GroupId, ...]]:
    """Return each image's group ids, such as its patient id. A shard set stores only their hashes."""
    groups = split.groups()

    @cache  # The cache lets all images with the same ids share one tuple, which saves memory.
    def ids_of(*hashes: int) -> tuple[GroupId, ...]:
        return tuple(GroupId(kind, value) for kind, value in zip(groups, hashes, strict=True) if value)

    return list(map(ids_of, *(column.tolist() for column in groups.values()))) if groups else [()] * len(split)


def unique_names(sources: list[str]) -> list[str]:
    """Make duplicate names unique by numbering them: the second `a.png` becomes `a.png (2)`."""
    taken, uses = set(sources), Counter[str]()
    names = []
    for source in sources:
        name, is_repeat = source, source in uses
        uses[source] += 1
        while is_repeat and (name := f"{source} ({uses[source]})") in taken:
            uses[source] += 1
        names.append(name)
    return names
