"""Sources that are already shards: WebDataset tars, and a longtail set."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.images import SUFFIXES, encode_png
from longtail.data_prep.manifest import RAW, Reject
from longtail.data_prep.shard_set import ShardSet, Split
from longtail.data_prep.sources.archives import Archive, members
from longtail.data_prep.sources.catalog import SPLIT_NAMES, Catalog, Entry, Item, Origin, Stored, item_of_bytes
from longtail.data_prep.sources.label_files import class_id

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_LABEL_BYTES = 100


def read_tars(tars: Sequence[Path]) -> Catalog:
    """Samples of an image and a `.cls` member. A split is read from each tar's name or its folder's."""
    catalog = Catalog([])
    splits = [_split_of(tar) for tar in tars]
    if None in splits and any(splits):
        raise UserError(f"{tars[splits.index(None)]} names no split, but the tars beside it do. Shard it with --split.")
    for tar, split in zip(tars, splits, strict=True):
        prefix = f"{tar.name}:"
        origin = Archive(tar, key=partial(_without_prefix, prefix))
        images, labels = defaultdict(list), {}
        for member, read in members(tar):
            folder, _, name = member.name.rpartition("/")
            key = (folder, name.partition(".")[0])
            if name.startswith("."):
                catalog.passed_over += 1
            elif name.lower().endswith(".cls") and member.size <= MAX_LABEL_BYTES:
                labels[key] = class_id(read().decode(errors="replace"), prefix + member.name)
            elif Path(name).suffix.lower() in SUFFIXES:
                images[key].append(prefix + member.name)
        if not labels:
            raise UserError(
                f"{tar} has no .cls members, so it is not WebDataset. If it holds class folders, unpack it."
            )
        for key in sorted(images.keys() | labels.keys()):
            if key in labels and len(images[key]) == 1:
                catalog.entries.append(Entry(images[key][0], labels[key], split, origin))
            else:
                reason = f"has {len(images[key])} images, not one" if key in labels else "has no .cls member"
                catalog.rejected.append(Reject(source=prefix + "/".join(filter(None, key)), reason=reason))
    return catalog


class StoredSplit(Origin):
    """Hands over each image with what its set knows of it, so that it need not be decoded again."""

    def __init__(self, split: Split, sources: list[str]) -> None:
        self.split, self.rows = split, {source: row for row, source in enumerate(sources)}

    def stamp(self, source: str) -> str:
        return self.split.record.fingerprint

    def items(self, sources: dict[int, str]) -> Iterator[Item]:
        split, groups = self.split, self.split.groups()
        signatures = split.signatures() if split.record.signatures else np.empty((len(split), 0))
        for position, source in sources.items():
            row = self.rows[source]
            _, _, content, *_, height, width, encoding = split.index[row].item()
            data = encode_png(split.pixels(row)) if encoding == RAW else split.read(row)
            stored = Stored(height, width, content, signatures[row].tobytes(), *groups[row].tolist())
            yield item_of_bytes(position, data)._replace(stored=stored)


def read_set(folder: Path) -> Catalog:
    shard_set = ShardSet(folder)
    manifest = shard_set.manifest
    entries = []
    for name in manifest.splits:
        split = shard_set.split(name)
        sources = _unique(split.sources())
        origin = StoredSplit(split, sources)
        entries += [
            Entry(source, label, name, origin) for source, label in zip(sources, split.labels.tolist(), strict=True)
        ]
    short_sides = [split.short_side for split in manifest.splits.values()]
    return Catalog(
        entries,
        dict(enumerate(manifest.classes)),
        dataset=manifest.dataset,
        short_side=0 if 0 in short_sides else max(short_sides),
        passed_over=manifest.passed_over,
        rejected_earlier=manifest.rejected,
        sets=[manifest],
    )


def _unique(sources: list[str]) -> list[str]:
    """A set of version 1 may give two images one name."""
    taken, uses = set(sources), Counter[str]()
    names = []
    for source in sources:
        name, is_repeat = source, source in uses
        uses[source] += 1
        while is_repeat and (name := f"{source} ({uses[source]})") in taken:
            uses[source] += 1
        names.append(name)
    return names


def _without_prefix(prefix: str, name: str) -> str:
    return name.removeprefix(prefix)


def _split_of(tar: Path) -> str | None:
    words = [*re.findall("[a-z]+", tar.name.lower()), tar.parent.name.lower()]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
