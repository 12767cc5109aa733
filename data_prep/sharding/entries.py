"""Which of a catalog's images a job takes, and which of them the holdout may choose from."""

import numpy as np

from longtail.common.errors import UserError
from longtail.data_prep.manifest import DEFAULT_HOLDOUT
from longtail.data_prep.sharding.selection import cut_long_tail
from longtail.data_prep.sources.catalog import Catalog, Entry, split_name


def chosen_entries(
    catalog: Catalog, ids: dict[int | str, int], split: str | None, holdout: float | None, imbalance: float | None
) -> list[Entry]:
    """The entries with their class ids and splits, cut to a long tail if asked, in one order for any kind of source."""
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
    ]
    if imbalance is not None:
        training = [entry for entry in entries if entry.split in (None, "train")]
        if not training:
            raise UserError("--imbalance cuts the training images, and this source has none.")
        kept = cut_long_tail(np.array([entry.label for entry in training]), imbalance)
        entries = [training[row] for row in kept] + [entry for entry in entries if entry.split not in (None, "train")]
    return sorted(entries, key=lambda entry: (entry.label, entry.source, entry.split or ""))


def holdout_share(entries: list[Entry], asked: float | None, is_growing: bool) -> float:
    """The share of the entries without a split that becomes val."""
    named = {entry.split for entry in entries}
    if None not in named:
        return 0
    if asked is not None:
        return asked
    return 0 if is_growing and "train" in named and "val" not in named else DEFAULT_HOLDOUT


def _reopened(catalog: Catalog, named: set[str | None], holdout: float) -> tuple[str, ...]:
    """The splits that --holdout divides anew, when every image has one already."""
    stored = sum(split.images for manifest in catalog.sets for split in manifest.splits.values())
    if stored == len(catalog.entries) and "train" in named:
        return "train", "val"
    if not holdout:
        return ()
    if "val" in named or "train" not in named:
        cause = "has its own val split" if "val" in named else "has none"
        raise UserError(f"--holdout cuts val from the training images, but the source {cause}. Leave --holdout out.")
    return ("train",)
