"""Choosing which of a catalog's images to shard, and comparing the counts with those of the published dataset."""

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import Manifest
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, split_name

DEFAULT_HOLDOUT = 0.1
PUBLISHED = {
    "inat2018": (8142, {"train": 437_513, "val": 24_426}),
    "imagenet-lt": (1000, {"train": 115_846, "val": 20_000, "test": 50_000}),
    "places-lt": (365, {"train": 62_500, "val": 7_300, "test": 36_500}),
    "cifar10": (10, {"train": 50_000, "test": 10_000}),
    "cifar100": (100, {"train": 50_000, "test": 10_000}),
}


def long_tail_counts(largest: int, classes: int, imbalance: float) -> list[int]:
    return [max(1, int(largest * (1 / imbalance) ** (rank / max(1, classes - 1)))) for rank in range(classes)]


def cut_long_tail(labels: np.ndarray, imbalance: float) -> np.ndarray:
    """Return the rows to keep for a long-tailed subset, following Cui et al. (2019).

    The number of images kept falls exponentially from the largest class to the smallest. Ties are broken by class id.
    """
    present, counts = np.unique(labels, return_counts=True)
    keep = np.empty_like(counts)
    keep[np.argsort(-counts, kind="stable")] = long_tail_counts(int(counts.max()), len(present), imbalance)
    generator = np.random.RandomState(0)  # The standard CIFAR-LT subsets are defined by this generator and seed.
    kept = []
    for rows, count in zip(np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1]), keep, strict=True):
        generator.shuffle(rows)
        kept.append(rows[:count])
    return np.concatenate(kept)


def chosen_entries(
    catalog: Catalog, ids: dict[int | str, int], split: str | None, holdout: float | None, imbalance: float | None
) -> list[CatalogEntry]:
    """Return the catalog's entries with their final class ids, after applying --split and --imbalance.

    The entries are sorted by class and name, so their order does not depend on the source's format.
    """
    named = {entry.split for entry in catalog.entries}
    if split is not None:
        split = split_name(split)
        if others := sorted({name or split for name in named} - {split}):
            raise UserError(
                f"--split {split} was given, but the source has its own split '{others[0]}'. Leave --split out."
            )
        if holdout:
            raise UserError(f"--split puts every image in '{split}', so none can be held out. Leave one option out.")
    reopened = () if split or holdout is None or None in named else _reopened(catalog, named, holdout)
    entries = [
        entry._replace(label=ids[entry.label], split=None if entry.split in reopened else split or entry.split)
        for entry in catalog.entries
        if entry.label in ids
    ]
    if not entries:
        raise UserError("Every image of the source belongs to a class that a correction removed.")
    if imbalance is not None:
        training = [entry for entry in entries if entry.split in (None, "train")]
        if not training:
            raise UserError("--imbalance cuts the training images, and this source has none.")
        labels = np.array([entry.label for entry in training])
        _check_imbalance(np.unique(labels, return_counts=True)[1], imbalance)
        kept = cut_long_tail(labels, imbalance)
        entries = [training[row] for row in kept] + [entry for entry in entries if entry.split not in (None, "train")]
    return sorted(entries, key=lambda entry: (entry.label, entry.source, entry.split or ""))


def holdout_share(entries: list[CatalogEntry], asked: float | None, is_growing: bool) -> float:
    """Return the fraction to hold out as `val`, from the entries that have no split yet."""
    named = {entry.split for entry in entries}
    if None not in named:
        return 0
    if asked is not None:
        return asked
    return 0 if is_growing and "train" in named and "val" not in named else DEFAULT_HOLDOUT


def _check_imbalance(counts: np.ndarray, imbalance: float) -> None:
    """Raise if `imbalance` is lower than the ratio of largest to smallest class that the data already has.

    Subsampling keeps all of the largest class, so it can only increase that ratio.
    """
    largest, smallest = counts.max(), counts.min()
    if smallest < int(largest / imbalance):
        raise UserError(
            f"--imbalance {imbalance:g} cannot be reached: the largest class has {largest:,} training images and the "
            f"smallest {smallest:,}, a ratio of {largest / smallest:,.1f} already. Give a higher one, or leave it out."
        )


def _reopened(catalog: Catalog, named: set[str | None], holdout: float) -> tuple[str, ...]:
    """Return the splits whose images --holdout should divide again between `train` and `val`.

    This applies only to a source in which every image already has a split.
    """
    if "train" in named and all(entry.origin.manifest for entry in catalog.entries):
        return "train", "val"
    if not holdout:
        return ()
    if "val" in named or "train" not in named:
        cause = "has its own val split" if "val" in named else "has none"
        raise UserError(f"--holdout cuts val from the training images, but the source {cause}. Leave --holdout out.")
    return ("train",)


def differences_from_published(manifest: Manifest, imbalance: float | None) -> list[str]:
    if manifest.dataset is None:
        return []
    classes, images = PUBLISHED[manifest.dataset]
    if manifest.dataset.startswith("cifar") and "train" in manifest.splits:
        # CIFAR-LT has one published version for each standard imbalance ratio. If --imbalance was not given, as when
        # copying a set, accept the class counts of any standard ratio.
        ratios = [imbalance] if imbalance else [1, 10, 20, 50, 100, 200]
        cuts = [long_tail_counts(images["train"] // classes, classes, ratio) for ratio in ratios]
        counts = manifest.splits["train"].counts
        images = images | {"train": sum(counts if counts in cuts else cuts[0])}
    found = {name: split.images for name, split in manifest.splits.items()}
    totals = [("classes", len(manifest.classes), classes)]
    totals += [(f"{name} images", found.get(name, 0), count) for name, count in images.items()]
    totals.append(("corrected images or classes", sum(made.action != "keep" for made in manifest.decisions), 0))
    return [f"{have:,} {what}, not {published:,}" for what, have, published in totals if have != published]
