"""Sources that are already shards: WebDataset tars, and a longtail set."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from longtail.common.errors import UserError
from longtail.data_prep.images import SUFFIXES, encode_png
from longtail.data_prep.manifest import RAW, Reject
from longtail.data_prep.shard_set import ShardSet, Split
from longtail.data_prep.sources.archives import Archive, members
from longtail.data_prep.sources.catalog import SPLIT_NAMES, Catalog, Entry, Held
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


def read_set(folder: Path) -> Catalog:
    shard_set = ShardSet(folder)
    manifest = shard_set.manifest
    entries = []
    for name in manifest.splits:
        split = shard_set.split(name)
        rows = {source: row for row, source in enumerate(split.sources())}
        origin = Held(partial(_stored_bytes, split, rows), split.record.fingerprint)
        labels = split.labels
        entries += [Entry(source, int(labels[row]), name, origin) for source, row in rows.items()]
    short_sides = [split.short_side for split in manifest.splits.values()]
    return Catalog(
        entries,
        dict(enumerate(manifest.classes)),
        dataset=manifest.dataset,
        short_side=0 if 0 in short_sides else max(short_sides),
        passed_over=manifest.passed_over,
        rejected_earlier=manifest.rejected,
    )


def _stored_bytes(split: Split, rows: dict[str, int], source: str) -> bytes:
    row = rows[source]
    return encode_png(split.pixels(row)) if split.index["encoding"][row] == RAW else split.read(row)


def _without_prefix(prefix: str, name: str) -> str:
    return name.removeprefix(prefix)


def _split_of(tar: Path) -> str | None:
    words = [*re.findall("[a-z]+", tar.name.lower()), tar.parent.name.lower()]
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
