"""`longtail shard`, from a catalog of labelled images to a finished shard set.

`build_set` goes through four steps:

1. `ShardJob` gives the classes their ids and chooses the entries.
2. Workers decode, check and shrink the images, and write them to tars in resumable chunks (chunks.py).
3. `place_images` decides each image's split, so that nothing leaks between splits (placement.py).
4. The tars are regrouped by split (regrouping.py), indexed (split_files.py) and moved into place (commit.py).

Nothing outside the set's work folder changes before the commit, so a killed job loses only the tars being written.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import digest, is_remote
from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.common.work_shard import WorkShard
from longtail.data_prep.dataset.decisions import combined
from longtail.data_prep.dataset.manifest import (
    MANIFEST,
    WORK_FOLDER,
    Decoding,
    Manifest,
    Reject,
    ShardFormat,
    read_manifest,
)
from longtail.data_prep.dataset.summary import reject_lines
from longtail.data_prep.dataset.taxonomy import Lineages
from longtail.data_prep.sharding import commit
from longtail.data_prep.sharding.chunks import Chunks, Tar, Written
from longtail.data_prep.sharding.conversion import conversion_for, report_conversions
from longtail.data_prep.sharding.ffcv_writer import require_ffcv
from longtail.data_prep.sharding.placement import Choices, Placement, place_images, restore_holdout
from longtail.data_prep.sharding.regrouping import tars_by_split
from longtail.data_prep.sharding.rejects import check_rejects
from longtail.data_prep.sharding.reused_tars import unchanged_tars
from longtail.data_prep.sharding.selection import chosen_entries, differences_from_published, holdout_share
from longtail.data_prep.sharding.split_files import finish_splits
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, file_stamp
from longtail.data_prep.sources.classes import class_table
from longtail.data_prep.splits.duplicates import find_duplicates
from longtail.data_prep.splits.group_ids import IdChoice
from longtail.data_prep.splits.image_table import TestChoice


@dataclass(frozen=True)
class ShardOptions:
    """The options of `longtail.shard` that apply after the sources are read. See that function's docstring."""

    split: str | None = None
    storage: ShardFormat | None = None
    short_side: int | None = None
    imbalance: float | None = None
    holdout: float | None = None
    skip_bad: bool = False
    keep_case: bool = False
    workers: int | None = None
    first_page: bool = False
    tied_to_test: TestChoice = None
    group_ids: IdChoice = None
    group_key: Path | None = None
    name_families: bool = True
    lineages: Lineages | None = None  # Each class's genus, family and so on, from `choose_taxonomy`.
    # `longtail eval` sets these two, so that it converts images exactly as the model's training images were converted.
    white_level: int | None = None
    decoding: Decoding | None = None


def build_set(catalog: Catalog, out: Path, options: ShardOptions) -> Manifest:
    """Create the shard set `out`, or add splits to it. Calling this again resumes or repairs the set."""
    commit.finish_commit(out)
    job = ShardJob(catalog, out, options)
    if job.is_done():
        return read_manifest(out)
    with commit.working_in(out, job.manifest_stamp, as_part=False) as work:
        old_tars, chunks = job.plan(work, job.stamps.__getitem__)
        written = chunks.write_all()
        written.tars[:0] = old_tars
        rejected = check_rejects(written, catalog, job.entries, options.skip_bad, work)
        report_conversions(written)
        placement = job.place(written.tars)
        job.finish(written, placement, rejected, work)
    return job.manifest


def build_part(catalog: Catalog, out: Path, options: ShardOptions, part: WorkShard) -> None:
    """Convert only the images that belong to one `--part I/N`.

    A later call to `build_set` reuses the tars of all the parts, and finishes the set.
    """
    if (out / WORK_FOLDER / commit.COMMIT).exists():
        say(f"{out} needs only its last step, which the command without --part takes.")
        return
    job = ShardJob(catalog, out, options)
    if job.is_done(read=False):
        return
    with commit.working_in(out, job.manifest_stamp, as_part=True) as work:
        _, chunks = job.plan(work, lambda position: _stamp(job.entries[position]))
        written = chunks.write(part)
        if written.not_read:
            check_rejects(written, catalog, job.entries, options.skip_bad, work)
    images = counted(sum(len(tar.index) for tar in written.tars), "image")
    bad = f", and {len(written.bad):,} that cannot be used" if written.bad else ""
    say(f"Part {part} is done: {images}{bad}. When all are, the command without --part joins them.")


class ShardJob:
    """One `longtail shard` job, defined by its sources and options. Every `--part` process builds the same job."""

    def __init__(self, catalog: Catalog, out: Path, options: ShardOptions) -> None:
        self.catalog, self.out, self.options = catalog, out, options
        self.workers = options.workers or usable_cores()
        self.manifest_stamp = file_stamp(out / MANIFEST)
        self.manifest = commit.existing_manifest(out, options.storage)
        self._check_feasible()
        self.classes, self.entries = self._classes_and_entries()
        self.choices = Choices(
            holdout_share(self.entries, options.holdout, is_growing=bool(catalog.sets)),
            options.tied_to_test,
            options.group_ids,
            options.group_key,
            options.name_families and all(manifest.name_families for manifest in [self.manifest, *catalog.sets]),
            options.lineages.taxonomy(self.classes) if options.lineages else None,
        )
        short_side = catalog.short_side if options.short_side is None else options.short_side
        self.conversion = conversion_for(
            [*catalog.sets, self.manifest],
            short_side,
            options.first_page,
            options.white_level,
            options.decoding,
            has_boxes=any(entry.box for entry in self.entries),
        )
        self.own_splits = self._splits_made_earlier()
        self._check_other_splits()

    @cached_property
    def stamps(self) -> list[str]:
        """The size and modification time of every source file. A `--part` process does not use this full list."""
        return list(map(_stamp, self.entries))

    def is_done(self, read: bool = True) -> bool:
        """Return whether an earlier run of this job already wrote its splits, and their files are intact."""
        if not self.own_splits:
            return False
        if damaged := commit.damaged_splits(self.out, self.manifest, self.own_splits, read):
            say(f"The '{damaged[0]}' split of {self.out} is damaged, so its images are sharded again.")
        else:
            say(f"{self.out} already holds these images, and their files are intact.")
        return not damaged

    def plan(self, work: Path, stamp_at: Callable[[int], str]) -> tuple[list[Tar], Chunks]:
        """Return the existing tars that can be reused unchanged, and a `Chunks` that converts all the other images."""
        old_tars = unchanged_tars(self.entries, self.conversion.short_side, self.out)
        is_left = np.ones(len(self.entries), bool)
        for tar in old_tars:
            is_left[tar.positions] = False
        return old_tars, Chunks(self.entries, np.flatnonzero(is_left), stamp_at, self.conversion, work, self.workers)

    def place(self, tars: list[Tar]) -> Placement:
        """Decide the label and the split of each image in `tars`."""
        others = {name: split for name, split in self.manifest.splits.items() if name not in self.own_splits}
        if self.own_splits and self.choices.tied_to_test != "skip":
            others = {}  # This is a repair. The splits were already checked for leakage when they were first written.
        other_splits = commit.existing_splits(self.out, self.manifest.model_copy(update={"splits": others}))
        placement = place_images(
            tars, self.entries, self.classes, self.catalog, self.manifest, other_splits, self.choices, self.out
        )
        if self.own_splits and self.choices.holdout:
            restore_holdout(placement, self.manifest, self.out)
        return placement

    def finish(self, written: Written, placement: Placement, rejected: list[Reject], work: Path) -> None:
        """Write the splits' files and the manifest, and commit them."""
        manifest, before = self.manifest, self.manifest.model_copy(deep=True)
        manifest.classes, manifest.decoding = placement.classes, self.conversion.decoding
        manifest.taxonomy = self.options.lineages.taxonomy(manifest.classes) if self.options.lineages else None
        entries, stamps = self.entries, self.stamps
        # Some classes were dropped, so a rerun will use different class ids. Compute the job's hash with those ids, so
        # that the rerun recognises its splits.
        if manifest.classes != self.classes:
            entries = self._classes_and_entries()[1]
            stamps = list(map(_stamp, entries))
        signature = self._signatures(entries, stamps)[-1]

        tars = tars_by_split(written.tars, placement, work, self.workers, mix=manifest.storage == "wds")
        moves = finish_splits(tars, placement, manifest, self.out, self.conversion.short_side, signature)
        if not self.own_splits:
            self._describe_new_splits(written, placement, rejected)
            predecessors = [before] if before.splits else self.catalog.sets
            manifest.first_fingerprint = predecessors[0].lineage if predecessors else manifest.fingerprint
            folders = {name: self.out if name in before.splits else work for name in manifest.splits}
            manifest.duplicates = find_duplicates(manifest, folders)
        elif manifest.fingerprint != before.fingerprint:
            manifest.rejected += [reject for reject in rejected if reject not in before.rejected]
            say("The source now gives other pixels than it did, so runs on this set cannot be continued.")
        outdated = {file.name for file in before.files} - {file.name for file in manifest.files}
        commit.commit(self.out, manifest, {**moves, **dict.fromkeys(outdated)}, self.manifest_stamp)

    def _describe_new_splits(self, written: Written, placement: Placement, rejected: list[Reject]) -> None:
        manifest, catalog = self.manifest, self.catalog
        manifest.dataset = manifest.dataset or catalog.dataset
        manifest.passed_over += catalog.passed_over
        manifest.rejected += catalog.rejected_earlier + rejected
        manifest.decisions = combined([manifest.decisions, catalog.decisions])
        manifest.relabelled += catalog.relabelled + placement.relabelled
        manifest.differences = differences_from_published(manifest, self.options.imbalance)
        manifest.white_level = written.white_level
        manifest.name_families = self.choices.name_families
        manifest.automatic_holdout |= placement.has_automatic_val and "val" in placement.splits

    def _check_feasible(self) -> None:
        if not self.catalog.entries:
            listing = "".join(f"\n  {line}" for line in reject_lines(self.catalog.rejected))
            raise UserError(f"The source lists no images{' that can be used:' if listing else '.'}{listing}")
        if self.manifest.storage == "ffcv":
            if is_remote(self.out):
                raise UserError("A split in FFCV's format is one file, which is written on a disk. Give a local --out.")
            require_ffcv()

    def _classes_and_entries(self) -> tuple[list[str], list[CatalogEntry]]:
        options = self.options
        classes, ids = class_table(self.catalog, self.manifest.classes, options.keep_case, self.manifest.decisions)
        return classes, chosen_entries(self.catalog, ids, options.split, options.holdout, options.imbalance)

    def _signatures(self, entries: list[CatalogEntry], stamps: list[str]) -> list[str]:
        """Return hashes of this job's images and options, used to recognise splits that the same job wrote earlier.

        A split matches if it recorded any of these hashes. A newly written split records the last hash in the list.
        """
        hashed = hashlib.sha256(repr((self.conversion.short_side, self.choices.holdout)).encode())
        for entry, stamp in zip(entries, stamps, strict=True):
            hashed.update(repr((entry.source, entry.label, entry.split, entry.group, stamp)).encode())
        if not self.options.name_families:
            hashed.update(b"no name families")
        signature, answers = hashed.hexdigest()[:16], [self.choices.tied_to_test, self.choices.group_ids]
        # --tied-to-test and --group-ids matter only when the job would otherwise fail. So a split that was written
        # without them also matches a command that has them.
        return [signature, digest([signature, answers])] if any(answers) else [signature]

    def _splits_made_earlier(self) -> list[str]:
        """Return the splits that an earlier run of this same job wrote. Raise if it would overwrite another job's."""
        splits = self.manifest.splits
        if not splits:
            return []
        signatures = self._signatures(self.entries, self.stamps)
        own = [name for name, split in splits.items() if split.job in signatures]
        names = {entry.split or "train" for entry in self.entries} | ({"val"} if self.choices.holdout else set())
        if not own and (taken := sorted(names & splits.keys())):
            raise UserError(
                f"{self.out} already has a '{taken[0]}' split, made from other images or options. Give a new --out, or "
                "add another split with --split. To add images to it: "
                f"longtail shard {self.out} NEW-IMAGES --out NEW-SET"
            )
        return own

    def _check_other_splits(self) -> None:
        """Check the splits that other jobs wrote. Damage raises an error, or only warns if this job is a repair."""
        others = [name for name in self.manifest.splits if name not in self.own_splits]
        if damaged := commit.damaged_splits(self.out, self.manifest, others, read=False):
            message = f"The '{damaged[0]}' split of {self.out} is damaged. The command that added it mends it."
            if not self.own_splits:
                raise UserError(message)
            say(message)


def _stamp(entry: CatalogEntry) -> str:
    return entry.origin.stamp(entry.source)
