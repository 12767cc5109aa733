"""A sharding job from start to finish. Nothing outside its work folder changes until the last, short step."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import locked, read_json, write_json
from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.data_prep.manifest import MANIFEST, WORK_FOLDER, Manifest, Reject, Storage, read_manifest
from longtail.data_prep.sharding.audit import differences_from_published, find_duplicates
from longtail.data_prep.sharding.beton import require_ffcv
from longtail.data_prep.sharding.chunks import write_chunks
from longtail.data_prep.sharding.selection import cut_long_tail
from longtail.data_prep.sharding.splits import finish_split, hold_out
from longtail.data_prep.sources.catalog import Catalog, Entry, file_stamp, split_name
from longtail.data_prep.sources.classes import class_table

DEFAULT_HOLDOUT = 0.1
COMMIT = "commit.json"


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


def build_set(catalog: Catalog, out: Path, options: ShardOptions) -> Manifest:
    work = out / WORK_FOLDER
    if (work / COMMIT).exists():
        _commit(out)
    stamp_when_read = file_stamp(out / MANIFEST)
    manifest = _existing_manifest(out, options.storage)
    if not catalog.entries:
        raise UserError("The source lists no images.")
    if manifest.storage == "ffcv":
        require_ffcv()
    manifest.classes, ids = class_table(catalog, manifest.classes, options.keep_case)
    entries = _chosen_entries(catalog, ids, options)
    holdout = _holdout_share(entries, options)
    short_side = catalog.short_side if options.short_side is None else options.short_side
    stamps = [entry.origin.stamp(entry.source) for entry in entries]
    if all(stamp == "missing" for stamp in stamps):
        raise UserError(f"None of the images exists, such as {entries[0].source}. Say where they lie with --root.")

    job = _job_signature(entries, stamps, short_side, holdout)
    splits = {entry.split or "train" for entry in entries} | ({"val"} if holdout else set())
    if taken := sorted(splits & manifest.splits.keys()):
        if all(manifest.splits[name].job == job for name in taken):
            say(f"{out} already holds these images.")
            return read_manifest(out)
        raise UserError(
            f"{out} already has a '{taken[0]}' split, made from other images or options. "
            "Give a new --out, or add another split with --split."
        )

    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock", busy=f"Another `longtail shard` is writing to {out}."):
        if file_stamp(out / MANIFEST) != stamp_when_read:
            raise UserError(f"Another `longtail shard` has just changed {out}. Run this command again.")
        parts, bad = write_chunks(entries, stamps, short_side, work, options.workers or usable_cores())
        rejected = catalog.rejected + [Reject(source=entries[at].source, reason=bad[at]) for at in sorted(bad)]
        if not parts or (rejected and not options.skip_bad):
            listing = "".join(f"  {reject.source}: {reject.reason}\n" for reject in rejected)
            way_out = "Mend them, or run the same command with --skip-bad to finish without them." if parts else ""
            raise UserError(f"{len(rejected):,} of the images cannot be used:\n{listing}{way_out}")
        if holdout:
            parts = hold_out(parts, entries, holdout, work)

        folders = dict.fromkeys(manifest.splits, out)
        moves: dict[str, str] = {}
        for split in manifest.splits.values():
            split.counts += [0] * (len(manifest.classes) - len(split.counts))
        for name in sorted({part.split for part in parts}, key=lambda name: (name != "train", name != "val", name)):
            own = [part for part in parts if part.split == name]
            manifest.splits[name], files = finish_split(name, own, entries, manifest, work, short_side, job)
            folders[name] = work
            moves |= files
        manifest.dataset = manifest.dataset or catalog.dataset
        manifest.passed_over += catalog.passed_over
        manifest.rejected += catalog.rejected_earlier + rejected
        manifest.duplicates = find_duplicates(manifest, folders)
        manifest.differences = differences_from_published(manifest, options.imbalance)
        write_json(work / MANIFEST, manifest.model_dump())
        write_json(work / COMMIT, moves | {MANIFEST: MANIFEST})
        _commit(out)
    return manifest


def _existing_manifest(out: Path, storage: Storage | None) -> Manifest:
    if (out / MANIFEST).exists():
        manifest = read_manifest(out)
        if storage not in (None, manifest.storage):
            raise UserError(
                f"{out} is stored as {manifest.storage}. To convert it: "
                f"longtail shard {out} --format {storage} --out NEW"
            )
        return manifest
    if out.exists() and (not out.is_dir() or any(child.name != WORK_FOLDER for child in out.iterdir())):
        raise UserError(f"{out} already holds something that is not a shard set. Give a new or empty folder as --out.")
    return Manifest(storage=storage or "wds")


def _chosen_entries(catalog: Catalog, ids: dict[int | str, int], options: ShardOptions) -> list[Entry]:
    """The entries with their class ids and splits, cut to a long tail if asked, in one order for any kind of source."""
    split = split_name(options.split) if options.split is not None else None
    if split and (others := sorted({entry.split or split for entry in catalog.entries} - {split})):
        raise UserError(
            f"--split {split} was given, but the source has its own split '{others[0]}'. Leave --split out."
        )
    entries = [entry._replace(label=ids[entry.label], split=split or entry.split) for entry in catalog.entries]
    if options.imbalance is not None:
        training = [entry for entry in entries if entry.split in (None, "train")]
        if not training:
            raise UserError("--imbalance cuts the training images, and this source has none.")
        kept = cut_long_tail(np.array([entry.label for entry in training]), options.imbalance)
        entries = [training[row] for row in kept] + [entry for entry in entries if entry.split not in (None, "train")]
    return sorted(entries, key=lambda entry: (entry.label, entry.source, entry.split or ""))


def _holdout_share(entries: list[Entry], options: ShardOptions) -> float:
    if entries[0].split is None:
        return DEFAULT_HOLDOUT if options.holdout is None else options.holdout
    if options.holdout:
        raise UserError(
            "--holdout is for a source with no split named. Shard the training images alone, "
            "without --split, then add the others with it."
        )
    return 0


def _job_signature(entries: list[Entry], stamps: list[str], short_side: int, holdout: float) -> str:
    signature = hashlib.sha256(repr((short_side, holdout)).encode())
    for entry, stamp in zip(entries, stamps, strict=True):
        signature.update(repr((entry.source, entry.label, entry.split, entry.group, stamp)).encode())
    return signature.hexdigest()[:16]


def _commit(out: Path) -> None:
    """Move the finished files into place, the manifest last. After a kill this runs again."""
    work = out / WORK_FOLDER
    for name, work_name in read_json(work / COMMIT).items():
        if (work / work_name).exists():
            (work / work_name).replace(out / name)
    for journal in work.glob("chunk-*.json"):  # before the commit record, so that none outlives its moved tar
        journal.unlink()
    (work / COMMIT).unlink()
    shutil.rmtree(work, ignore_errors=True)  # NFS keeps the open lock file for a moment
