"""Deciding the label, name and split of every image that a job has read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.common.text import counted, some
from longtail.data_prep.dataset.coarse_labels import CoarseLabels
from longtail.data_prep.dataset.decisions import combined
from longtail.data_prep.dataset.manifest import Manifest, Relabelled
from longtail.data_prep.dataset.migrations import BURST, FRAME, NAME_FAMILY
from longtail.data_prep.dataset.shard_set import Split, is_intact
from longtail.data_prep.dataset.taxonomy import Taxonomy
from longtail.data_prep.images.boxes import frame_name
from longtail.data_prep.images.identity import ImageKeys
from longtail.data_prep.sharding.chunks import Tar
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry
from longtail.data_prep.sources.packaged.stored import stored_ids, unique_names
from longtail.data_prep.splits import growth
from longtail.data_prep.splits.group_ids import GroupIds, IdChoice
from longtail.data_prep.splits.holdout import hold_out
from longtail.data_prep.splits.image_table import LEFT_OUT, UNDECIDED, ImageTable, TestChoice, is_test
from longtail.data_prep.splits.leakage_groups import find_bursts, leakage_groups
from longtail.data_prep.splits.name_families import find_name_families
from longtail.data_prep.splits.replay import Replay


class Choices(NamedTuple):
    """The options of `longtail shard` that affect which split each image is put in."""

    holdout: float
    tied_to_test: TestChoice
    group_ids: IdChoice
    group_key: Path | None
    name_families: bool
    taxonomy: Taxonomy | None


@dataclass
class Placement:
    """The final split, label and name of each image. Every array has one row for each of the job's entries."""

    classes: list[str]
    splits: np.ndarray  # LEFT_OUT for an entry that does not go into the set
    labels: np.ndarray
    names: np.ndarray
    ids: np.ndarray
    groups: dict[str, np.ndarray]
    is_changed: np.ndarray  # True if the final label or name differs from what was written in the image's tar
    relabelled: list[Relabelled]
    has_automatic_val: bool


def place_images(
    tars: list[Tar],
    entries: Sequence[CatalogEntry],
    classes: list[str],
    catalog: Catalog,
    manifest: Manifest,
    other_splits: list[Split],
    choices: Choices,
    out: Path,
) -> Placement:
    """Decide each image's final label and split.

    This applies earlier corrections, drops images that the set already has, and keeps related images in one split.

    Args:
        tars: The tars that hold the images which could be read.
        entries: The job's entries, whose labels are ids into `classes`.
        classes: The class names by id.
        catalog: The catalog of all the sources. It includes the manifests and corrections of any input shard sets.
        manifest: The manifest that `out` had before this job.
        other_splits: The splits that `out` has already, if the job adds a split to it.
        choices: The user's options.
        out: The set that is being written.
    """
    sets, decisions = catalog.sets, combined([manifest.decisions, catalog.decisions])
    table = _image_table(tars, entries, sets, choices.group_key, out)
    _check_reviewed_files(table, entries)
    labels_read = np.unique(table.labels)
    drawn = sum(source.splits["val"].images for source in sets if source.automatic_holdout)
    had_automatic_val = bool((table.stored_splits == "val").sum() <= drawn)
    has_automatic_val = bool((table.splits == "val").sum() <= drawn)

    relabelled = []
    if decisions or table.later_generations:
        replay = Replay(table, classes, decisions, sets)
        replay.resolve_reused_names([entries[position].given_label for position in table.positions])
        replay.apply_removals()
        replay.apply_labels()
        for generation in table.later_generations:
            relabelled += replay.merge_repeats(generation, choices.tied_to_test, had_automatic_val)
    if relabelled:
        examples = some((f"{image.source} ({image.old_label} -> {image.label})" for image in relabelled), 3)
        say(f"{counted(len(relabelled), 'image')} came again with another label, and the newer wins: {examples}.")
    is_growing = bool(table.later_generations)
    table.groups.join_renamed_columns()
    _drop_left_out(table)

    coarse = CoarseLabels(choices.taxonomy, classes, np.bincount(table.labels, minlength=len(classes)))
    _assign_splits(table, choices, is_growing, has_automatic_val, is_coarse=coarse.levels > 0)
    if table.groups.columns and any(split.record.groups for split in other_splits) and choices.group_ids != "new":
        ids = [entries[position].ids for position in table.positions]
        ids += [own for split in other_splits for own in stored_ids(split)]
        growth.check_added_split(table, GroupIds(ids, choices.group_key, out), other_splits, choices.tied_to_test)
    _drop_left_out(table)
    growth.report_shared_groups(table)
    _make_names_unique(table)

    # A new class whose images were all left out does not become a class of the set.
    earlier = {name for source in [manifest, *sets] for name in source.classes}
    emptied = np.setdiff1d(labels_read, table.labels).tolist()
    unborn = [label for label in emptied if classes[label] not in earlier]
    table.labels -= np.searchsorted(unborn, table.labels).astype(table.labels.dtype)
    kept_classes = np.delete(np.array(classes, object), unborn).tolist()
    return _placement(table, entries, kept_classes, relabelled, has_automatic_val)


def _assign_splits(
    table: ImageTable, choices: Choices, is_growing: bool, has_automatic_val: bool, is_coarse: np.ndarray
) -> None:
    """Assign a split to each image that has none, and check that new images do not leak into existing splits."""
    is_undecided = table.splits == UNDECIDED
    has_two_sides = choices.holdout > 0 or not np.isin(table.splits, ["train", UNDECIDED]).all()
    needs_groups = has_two_sides and (is_growing or is_undecided.any())
    inferred, names = table.groups.inferred, list(map(frame_name, table.names))
    if choices.name_families:
        inferred[NAME_FAMILY] = find_name_families(names, table.labels, inferred[NAME_FAMILY], report=needs_groups)
    else:
        inferred[NAME_FAMILY][:] = 0
    if needs_groups:
        if is_growing:
            _match_group_ids(table, choices.group_ids)
        subjects = [*table.groups.columns.values(), *inferred.values()]
        groups = leakage_groups(
            table.labels, table.keys.contents, table.keys.signatures, subjects, is_growing=is_growing
        )
        if is_growing and is_test(table.splits).any():
            growth.protect_test(table, groups, choices.tied_to_test)
        growth.join_earlier_splits(table, groups, has_automatic_val)
        hold_out(table, groups.numbers(), choices.holdout, is_undecided, is_coarse)
        table.splits[table.splits == UNDECIDED] = "train"
        if is_growing and has_automatic_val:
            growth.release_leaked_holdout(table, groups)
    else:
        table.splits[is_undecided] = "train"


def _match_group_ids(table: ImageTable, choice: IdChoice) -> None:
    if choice != "new":
        table.groups.check_one_key()
    may_train = ~table.is_stored & np.isin(table.splits, ["train", UNDECIDED])
    if may_train.any():
        table.groups.match(table.is_stored, may_train, choice)
    elif choice == "new" and not table.is_stored.all():
        table.groups.match(table.is_stored, ~table.is_stored, choice)


def _image_table(
    tars: list[Tar], entries: Sequence[CatalogEntry], sets: list[Manifest], key_file: Path | None, out: Path
) -> ImageTable:
    positions = np.concatenate([tar.positions for tar in tars])
    order = np.argsort(positions)
    index = np.concatenate([tar.index for tar in tars])[order]
    facts = np.concatenate([tar.facts for tar in tars])[order]
    read = [entries[position] for position in positions[order]]
    generation_of = {id(manifest): generation for generation, manifest in enumerate(sets)}
    generations = np.array([generation_of.get(id(entry.origin.manifest), len(sets)) for entry in read])
    splits = np.array([entry.split or UNDECIDED for entry in read], object)
    groups = GroupIds([entry.ids for entry in read], key_file, out)
    groups.inferred[BURST] |= find_bursts(index["label"], index["content"], facts["camera"], facts["second"])
    # A crop's id leads back to its frame's, which is the same under any name.
    crops = [(row, entry.box) for row, entry in enumerate(read) if entry.box]
    groups.inferred[FRAME][[row for row, _ in crops]] = [box.toggle_id(int(facts["id"][row])) for row, box in crops]
    return ImageTable(
        positions=positions[order],
        names=np.array([entry.source for entry in read], object),
        labels=index["label"],
        splits=splits,
        generations=generations,
        is_stored=generations < len(sets),
        stored_splits=np.where(generations < len(sets), splits, LEFT_OUT),
        keys=ImageKeys(facts["id"], index["content"], facts["signature"]),
        groups=groups,
    )


def _check_reviewed_files(table: ImageTable, entries: Sequence[CatalogEntry]) -> None:
    """Raise if an image file has changed since it was labelled on a review page, as when a camera reuses a name."""
    read = [entries[position] for position in table.positions]
    files = (
        entry.box.toggle_id(own) if entry.box else own for entry, own in zip(read, table.keys.ids.tolist(), strict=True)
    )
    if replaced := [row for row, file in enumerate(files) if (ids := read[row].reviewed_ids) and file not in ids]:
        raise UserError(
            f"{counted(len(replaced), 'file')} changed after the labels were chosen: "
            f"{table.examples(np.array(replaced))}. Delete their rows from the table. If they are still the same "
            "photos, delete its `longtail_id` column."
        )


def _make_names_unique(table: ImageTable) -> None:
    """Make image names unique within each split, by renaming the second `a.png` to `a.png (2)`."""
    for split in set(table.splits):
        rows = np.flatnonzero(table.splits == split)
        if len(set(table.names[rows])) < len(rows):
            rows = rows[np.argsort(~table.is_stored[rows], kind="stable")]
            table.names[rows] = unique_names(table.names[rows].tolist())


def _drop_left_out(table: ImageTable) -> None:
    table.drop_left_out()
    if not len(table):
        raise UserError("Every image of the source was left out, so there is nothing to write.")


def _placement(
    table: ImageTable,
    entries: Sequence[CatalogEntry],
    classes: list[str],
    relabelled: list[Relabelled],
    has_automatic_val: bool,
) -> Placement:
    def by_entry(column: np.ndarray, missing: object = 0) -> np.ndarray:
        values = np.full(len(entries), missing, column.dtype)
        values[table.positions] = column
        return values

    rows = zip(table.positions.tolist(), table.labels.tolist(), table.names, strict=True)
    is_changed = np.array([(entries[at].label, entries[at].source) != (label, name) for at, label, name in rows])
    return Placement(
        classes=classes,
        splits=by_entry(table.splits, LEFT_OUT),
        labels=by_entry(table.labels),
        names=by_entry(table.names, ""),
        ids=by_entry(table.keys.ids),
        groups={kind: by_entry(column) for kind, column in (table.groups.columns | table.groups.inferred).items()},
        is_changed=by_entry(is_changed),
        relabelled=relabelled,
        has_automatic_val=has_automatic_val,
    )


def restore_holdout(placement: Placement, manifest: Manifest, out: Path) -> None:
    """When repairing a damaged set, restore its original division into `train` and `val`.

    The division is read from the stored list of image names of either split, whichever is still intact.
    """
    rows = np.flatnonzero(np.isin(placement.splits, ["train", "val"]))
    if len(set(placement.names[rows])) < len(rows):
        return
    for name, other in (("val", "train"), ("train", "val")):
        record = manifest.splits.get(name)
        if record and is_intact(out, record.sources, read=True):
            listed = set(map(json.loads, (out / record.sources.name).read_text().splitlines()))
            placement.splits[rows] = [name if source in listed else other for source in placement.names[rows]]
            return
