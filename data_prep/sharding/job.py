"""A sharding job from start to finish. Nothing outside its work folder changes until the last, short step."""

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
from longtail.data_prep.dataset.manifest import (
    MANIFEST,
    WORK_FOLDER,
    Decoding,
    Manifest,
    Reject,
    Storage,
    read_manifest,
)
from longtail.data_prep.dataset.summary import reject_lines
from longtail.data_prep.images.bit_depth import PER_FILE, WHITE_LEVELS
from longtail.data_prep.sharding import commit
from longtail.data_prep.sharding.chunks import Chunks, Conversion, Tar, Written
from longtail.data_prep.sharding.ffcv_writer import require_ffcv
from longtail.data_prep.sharding.reused_tars import unchanged_tars
from longtail.data_prep.sharding.selection import chosen_entries, differences_from_published, holdout_share
from longtail.data_prep.sharding.split_files import divide, finish_splits
from longtail.data_prep.sources.catalog import Catalog, CatalogEntry, file_stamp
from longtail.data_prep.sources.classes import class_table
from longtail.data_prep.splits.duplicates import find_duplicates
from longtail.data_prep.splits.group_ids import IdChoice
from longtail.data_prep.splits.growth import (
    Choices,
    Placement,
    TestChoice,
)
from longtail.data_prep.splits.holdout import restore_holdout
from longtail.data_prep.storage.buckets import save

REJECTS_FILE = "rejected.txt"
DARK = 1 / 16  # of the white level


@dataclass(frozen=True)
class ShardOptions:
    split: str | None = None
    storage: Storage | None = None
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
    # To read files as the set that trained a model did.
    white_level: int | None = None
    decoding: Decoding | None = None


def build_set(catalog: Catalog, out: Path, options: ShardOptions) -> Manifest:
    """Make the set `out`, add splits to it, or continue or mend what the same call or its parts began."""
    commit.finish_commit(out)
    job = _Job(catalog, out, options)
    if job.is_done():
        return read_manifest(out)
    with commit.working_in(out, job.manifest_stamp, as_part=False) as work:
        old_tars, chunks = job.plan(work, job.stamps.__getitem__)
        written = chunks.write_all()
        written.tars[:0] = old_tars
        job.finish(written, work)
    return job.manifest


def build_part(catalog: Catalog, out: Path, options: ShardOptions, share: WorkShard) -> None:
    """Convert a share of the images. `build_set` finds them done, and is left with what needs all of them."""
    if (out / WORK_FOLDER / commit.COMMIT).exists():
        say(f"{out} needs only its last step, which the command without --part takes.")
        return
    job = _Job(catalog, out, options)
    if job.is_done(read=False):
        return
    with commit.working_in(out, job.manifest_stamp, as_part=True) as work:
        written = job.plan(work, job.stamp_at)[1].write(share)
        if written.not_read:
            _rejects(written, catalog, job.entries, options.skip_bad, work)
    images = counted(sum(len(tar.index) for tar in written.tars), "image")
    bad = f", and {len(written.bad):,} that cannot be used" if written.bad else ""
    say(f"Part {share} is done: {images}{bad}. When all are, the command without --part joins them.")


class _Job:
    """What a command's sources and options come to. It is the same for each part, and for the join."""

    def __init__(self, catalog: Catalog, out: Path, options: ShardOptions) -> None:
        self.catalog, self.out, self.options = catalog, out, options
        self.manifest_stamp = file_stamp(out / MANIFEST)
        self.manifest = manifest = commit.existing_manifest(out, options.storage)
        if not catalog.entries:
            listing = "".join(f"\n  {line}" for line in reject_lines(catalog.rejected))
            raise UserError(f"The source lists no images{' that can be used:' if listing else '.'}{listing}")
        if manifest.storage == "ffcv":
            if is_remote(out):
                raise UserError("A split in FFCV's format is one file, which is written on a disk. Give a local --out.")
            require_ffcv()
        manifest.classes, ids = class_table(catalog, manifest.classes, options.keep_case, manifest.renamed)
        self.entries = chosen_entries(catalog, ids, options.split, options.holdout, options.imbalance)
        holdout = holdout_share(self.entries, options.holdout, bool(catalog.sets))
        self.choices = Choices(holdout, options.tied_to_test, options.group_ids, options.group_key)
        short_side = catalog.short_side if options.short_side is None else options.short_side
        white_level = _white_level([manifest, *catalog.sets], options.white_level)
        manifest.decoding = _decoding([*catalog.sets, manifest], options)
        self.conversion = Conversion(short_side, white_level, manifest.decoding)
        self.to_mend = _splits_made_before(manifest, self.entries, holdout, self.names, out) if manifest.splits else []
        _check_other_splits(out, manifest, self.to_mend)

    def stamp_at(self, position: int) -> str:
        return self.entries[position].origin.stamp(self.entries[position].source)

    @cached_property
    def stamps(self) -> list[str]:
        """A look at every file, which a part avoids."""
        return list(map(self.stamp_at, range(len(self.entries))))

    @cached_property
    def names(self) -> list[str]:
        """By which a split says that this job made it. The last is the one to record."""
        name = _job_signature(self.entries, self.stamps, self.conversion.short_side, self.choices.holdout)
        answers = [self.choices.tied_to_test, self.choices.group_ids]
        return [name, digest([name, answers])] if any(answers) else [name]  # a set made without them needed none

    def is_done(self, read: bool = True) -> bool:
        if not self.to_mend:
            return False
        if damaged := commit.damaged_splits(self.out, self.manifest, self.to_mend, read):
            say(f"The '{damaged[0]}' split of {self.out} is damaged, so its images are sharded again.")
        else:
            say(f"{self.out} already holds these images, and their files are intact.")
        return not damaged

    def plan(self, work: Path, stamp_at: Callable[[int], str]) -> tuple[list[Tar], Chunks]:
        """The old tars that serve as they are, and the chunks of all other images."""
        old_tars = unchanged_tars(self.entries, self.conversion.short_side, self.out)
        is_left = np.ones(len(self.entries), bool)
        for tar in old_tars:
            is_left[tar.positions] = False
        return old_tars, Chunks(self.entries, np.flatnonzero(is_left), stamp_at, self.conversion, work, self._workers)

    def finish(self, written: Written, work: Path) -> None:
        catalog, entries, manifest, out = self.catalog, self.entries, self.manifest, self.out
        rejected = _rejects(written, catalog, entries, self.options.skip_bad, work)
        _say_conversions(written)
        placed = Placement(written.tars, entries, catalog.sets, self.choices, out)
        placed.leave_out_corrected(catalog.corrected, manifest.classes)
        relabelled = placed.decide(manifest.classes)
        if not self.to_mend:
            placed.say_shared_groups(commit.existing_splits(out, manifest))
        splits, groups = placed.by_entry()
        if self.to_mend and self.choices.holdout:
            restore_holdout(splits, entries, manifest, out)
        tars = divide(written.tars, splits, entries, work, self._workers)

        before = manifest.model_copy(deep=True)
        moves = finish_splits(tars, entries, groups, manifest, out, self.conversion.short_side, self.names[-1])
        if not self.to_mend:
            folders = {name: out if name in before.splits else work for name in manifest.splits}
            manifest.dataset = manifest.dataset or catalog.dataset
            manifest.passed_over += catalog.passed_over
            manifest.rejected += catalog.rejected_earlier + rejected
            manifest.duplicates = find_duplicates(manifest, folders)
            manifest.renamed += catalog.renamed
            manifest.corrected += catalog.corrected
            manifest.differences = differences_from_published(manifest, self.options.imbalance)
            manifest.white_level = written.white_level
            manifest.relabelled += catalog.relabelled + relabelled
            manifest.automatic_holdout |= placed.has_automatic_val and "val" in splits
        elif manifest.fingerprint != before.fingerprint:
            manifest.rejected += [reject for reject in rejected if reject not in before.rejected]
            say("The source now gives other pixels than it did, so runs on this set cannot be continued.")
        outdated = {file.name for file in before.files} - {file.name for file in manifest.files}
        commit.commit(out, manifest, {**moves, **dict.fromkeys(outdated)}, self.manifest_stamp)

    @property
    def _workers(self) -> int:
        return self.options.workers or usable_cores()


def _white_level(manifests: list[Manifest], asked: int | None) -> int | None:
    levels = [level for level in (asked, *(manifest.white_level for manifest in manifests)) if level is not None]
    if len(known := sorted(set(levels) - {PER_FILE})) > 1:
        raise UserError(
            f"These sets scaled their 16-bit images differently: white is {known[0]:,} in one and {known[1]:,} in "
            "another. Shard their original files together."
        )
    return max(levels, default=None)


def _decoding(manifests: list[Manifest], options: ShardOptions) -> Decoding:
    """New images are read as the old ones were, so that a photo that is given again has the same pixels."""
    decodings = [options.decoding] if options.decoding else [manifest.decoding for manifest in manifests]
    return Decoding(
        colour_profiles=all(decoding.colour_profiles for decoding in decodings),
        first_page=options.first_page or any(decoding.first_page for decoding in decodings),
    )


def _job_signature(entries: list[CatalogEntry], stamps: list[str], short_side: int, holdout: float) -> str:
    signature = hashlib.sha256(repr((short_side, holdout)).encode())
    for entry, stamp in zip(entries, stamps, strict=True):
        signature.update(repr((entry.source, entry.label, entry.split, entry.group, stamp)).encode())
    return signature.hexdigest()[:16]


def _splits_made_before(
    manifest: Manifest, entries: list[CatalogEntry], holdout: float, jobs: list[str], out: Path
) -> list[str]:
    """The splits that this very job wrote earlier. It may write over no others."""
    names = {entry.split or "train" for entry in entries} | ({"val"} if holdout else set())
    own = [name for name, split in manifest.splits.items() if split.job in jobs]
    if not own and (taken := sorted(names & manifest.splits.keys())):
        raise UserError(
            f"{out} already has a '{taken[0]}' split, made from other images or options. Give a new --out, or add "
            f"another split with --split. To add images to it: longtail shard {out} NEW-IMAGES --out NEW-SET"
        )
    return own


def _check_other_splits(out: Path, manifest: Manifest, own: list[str]) -> None:
    """Damage in a split that another command made is an error when adding a split, and a warning when mending."""
    if damaged := commit.damaged_splits(
        out, manifest, [name for name in manifest.splits if name not in own], read=False
    ):
        message = f"The '{damaged[0]}' split of {out} is damaged. The `longtail shard` command that added it mends it."
        if not own:
            raise UserError(message)
        say(message)


def _rejects(
    written: Written, catalog: Catalog, entries: list[CatalogEntry], skip_bad: bool, work: Path
) -> list[Reject]:
    """The images that the set goes without. Raises unless the user has allowed that."""
    failures = written.not_read or written.bad
    rejects = [Reject(source=entries[at].source, reason=failures[at]) for at in sorted(failures)]
    if written.not_read:
        what = "could not be read this time"
        way_out = "Put that right, or take them out of the source, and run the same command."
    else:
        rejects = catalog.rejected + rejects
        if written.tars and (skip_bad or not rejects):
            return rejects
        what = "cannot be used"
        way_out = "Mend them, or run the same command with --skip-bad to finish without them." if written.tars else ""
    everything = "".join(f"{reject.source}: {reject.reason}\n" for reject in rejects)
    save(work / REJECTS_FILE, everything.encode(errors="backslashreplace"))
    listing = "".join(f"  {line}\n" for line in reject_lines(rejects, f"{work / REJECTS_FILE}"))
    raise UserError(f"{len(rejects):,} of the images {what}:\n{listing}{way_out}")


def _say_conversions(written: Written) -> None:
    if shortened := sum(int(tar.facts["has_more"].sum()) for tar in written.tars):
        say(f"Files with several pages or frames, of which only the first is kept: {shortened:,}.")
    peaks, white_level = np.concatenate([tar.facts["peak"] for tar in written.tars]), written.white_level
    peaks, white = peaks[peaks >= 0], white_level or WHITE_LEVELS[-1]
    if len(peaks) and white_level:
        say(f"In {counted(len(peaks), 'image')} of more than 8 bits, {white:,} becomes white.")
    if dark := (peaks <= DARK * white).sum():
        way_out = "" if white_level else " This set has no white level: shard its original files anew."
        say(f"{dark:,} of the 16-bit images use a small part of their range and become nearly black.{way_out}")
