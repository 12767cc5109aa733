"""What a finished set says of itself: identical images in the wrong places, and departures from a published set."""

import json
from pathlib import Path

import numpy as np

from longtail.data_prep.manifest import Duplicate, Manifest
from longtail.data_prep.sharding.selection import long_tail_counts

SOURCES_SHOWN = 10
PUBLISHED = {
    "inat2018": (8142, {"train": 437_513, "val": 24_426}),
    "imagenet-lt": (1000, {"train": 115_846, "val": 20_000, "test": 50_000}),
    "places-lt": (365, {"train": 62_500, "val": 7_300, "test": 36_500}),
    "cifar10": (10, {"train": 50_000, "test": 10_000}),
    "cifar100": (100, {"train": 50_000, "test": 10_000}),
}


def differences_from_published(manifest: Manifest, imbalance: float | None) -> list[str]:
    if manifest.dataset is None:
        return []
    classes, images = PUBLISHED[manifest.dataset]
    if manifest.dataset.startswith("cifar") and "train" in manifest.splits:
        # Every standard cut is a published set. A copy of one no longer knows its ratio, but its counts tell.
        ratios = [imbalance] if imbalance else [1, 10, 20, 50, 100, 200]
        cuts = [long_tail_counts(images["train"] // classes, classes, ratio) for ratio in ratios]
        counts = manifest.splits["train"].counts
        images = images | {"train": sum(counts if counts in cuts else cuts[0])}
    found = {name: split.images for name, split in manifest.splits.items()}
    totals = [("classes", len(manifest.classes), classes)]
    totals += [(f"{name} images", found.get(name, 0), count) for name, count in images.items()]
    return [f"{have:,} {what}, not {published:,}" for what, have, published in totals if have != published]


def find_duplicates(manifest: Manifest, folders: dict[str, Path]) -> list[Duplicate]:
    """Identical images in two splits or under two labels. `folders` says where each split's files lie."""
    names = list(manifest.splits)
    indices = [np.load(folders[name] / split.index.name) for name, split in manifest.splits.items()]
    index = np.concatenate(indices)
    splits = np.repeat(np.arange(len(names)), [len(part) for part in indices])
    order = np.argsort(index["content"], kind="stable")
    _, starts, sizes = np.unique(index["content"][order], return_index=True, return_counts=True)
    lines: list[str] = []
    duplicates = []
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        rows = order[start : start + size]
        faults = [("in different splits", splits[rows]), ("under different labels", index["label"][rows])]
        if reason := " and ".join(fault for fault, values in faults if values.min() != values.max()):
            lines = lines or [
                line
                for name, split in manifest.splits.items()
                for line in (folders[name] / split.sources.name).read_text().splitlines()
            ]
            sources = [
                f"{json.loads(lines[row])} ({names[splits[row]]}, {manifest.classes[index['label'][row]]})"
                for row in rows[:SOURCES_SHOWN]
            ]
            duplicates.append(Duplicate(reason=reason, copies=int(size), sources=sources))
    return duplicates
