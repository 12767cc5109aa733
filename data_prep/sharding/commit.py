"""The output folder of `shard`: checking what it already holds, and committing a finished job's files to it.

A job writes only to a work folder inside the output folder. To commit, it verifies the files there, lists their final
names in `commit.json`, and moves them into place, the manifest last. If the job is killed after writing `commit.json`,
the next command completes the commit.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import is_remote, locked, read_json, write_json
from longtail.common.machine import usable_cores
from longtail.data_prep.dataset.manifest import MANIFEST, WORK_FOLDER, Manifest, ShardFormat, StoredFile, read_manifest
from longtail.data_prep.dataset.migrations import VERSION
from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.sharding.bucket_commit import COMMIT, another_writer, commit_to_bucket, finish_bucket_commit
from longtail.data_prep.sources.catalog import file_stamp
from longtail.data_prep.storage.buckets import (
    copy_within_store,
    file_sizes,
    is_folder,
    map_over,
    remove_file,
    remove_folder,
    save,
    sha256_of,
)
from longtail.data_prep.storage.staging import open_set

NOTE = "README"
TIMM_INFO = "_info.json"
_SOURCES = ".sources.jsonl"
_SET_FILE_NAME = re.compile(r"[a-z0-9_-]+(-\d{6}\.tar|\.beton|\.(index|ids|signatures|groups)\.npy|\.sources\.jsonl)")


def existing_manifest(out: Path, storage: ShardFormat | None) -> Manifest:
    """Return the manifest in `out`, or an empty manifest if the set is new or has lost its manifest."""
    if out.exists() and not is_folder(out):
        raise _not_a_set(out)
    names = file_sizes(out).keys() - {WORK_FOLDER}
    is_lost_set = any(name.endswith(_SOURCES) for name in names) and all(
        map(_SET_FILE_NAME.fullmatch, names - {MANIFEST, TIMM_INFO})
    )
    if MANIFEST not in names or (is_lost_set and not _is_json(out / MANIFEST)):
        if names and not is_lost_set:
            raise _not_a_set(out)
        return Manifest(storage=storage or "wds")
    manifest = read_manifest(out)
    if storage not in (None, manifest.storage):
        raise UserError(
            f"{out} is stored as {manifest.storage}. To convert it: longtail shard {out} --format {storage} --out NEW"
        )
    return manifest


def damaged_splits(out: Path, manifest: Manifest, names: list[str], read: bool) -> list[str]:
    """Return those splits among `names` in which a file has the wrong size or, with `read`, the wrong checksum."""
    sizes = file_sizes(out) if names else {}

    def is_intact(file: StoredFile) -> bool:
        return sizes.get(file.name) == file.bytes and (not read or sha256_of(out / file.name) == file.sha256)

    return [name for name in names if not all(map_over(out, is_intact, manifest.splits[name].files))]


def existing_splits(out: Path, manifest: Manifest) -> list[Split]:
    if is_remote(out) and manifest.splits:
        return list(map(open_set(str(out), cache_gb=0).split, manifest.splits))
    return [Split(out, name, record) for name, record in manifest.splits.items()]


@contextmanager
def working_in(out: Path, manifest_stamp: str, as_part: bool) -> Iterator[Path]:
    """Lock the work folder and yield it. Jobs run with `--part` share the lock, and any other job holds it alone.

    An object store has no locks, so there a concurrent writer is only detected when committing.
    """
    work, busy = out / WORK_FOLDER, f"Another `longtail shard` is writing to {out}."
    if not is_remote(out):
        work.mkdir(parents=True, exist_ok=True)
    with nullcontext() if is_remote(out) else locked(work / "lock", busy, shared=as_part):
        check_unchanged(out, manifest_stamp)
        try:  # Find out now, before any work is done, whether the folder can be written.
            save(work / NOTE, "The work of an unfinished `longtail shard`.\n")
        except OSError as error:
            raise UserError(f"Cannot write to {out}: {error.strerror or error}") from None
        yield work


def check_unchanged(out: Path, manifest_stamp: str) -> None:
    if file_stamp(out / MANIFEST) != manifest_stamp:
        raise UserError(f"Another `longtail shard` has just changed {out}. Run this command again.")


def check_replaceable(out: Path, manifest: Manifest, name: str) -> None:
    """Raise if writing the split `name` would overwrite leftover files in `out` that were made from other images."""
    record = manifest.splits[name]
    if not file_sizes(out).keys().isdisjoint(file.name for file in record.files):
        listed = out / record.sources.name
        if not listed.exists() or sha256_of(listed) != record.sources.sha256:
            raise UserError(
                f"{out} has the files of a '{name}' split of other images, but no manifest for them. Give a new --out."
            )


def check_work_file(path: Path, sha256: str, expected: StoredFile) -> None:
    """Raise if a file in the work folder has the wrong checksum. Delete it first, so that a rerun rewrites it."""
    if sha256 != expected.sha256:
        remove_file(path)
        raise UserError(
            f"{path} is damaged, or another `longtail shard` has written to it. Run this command again, by itself."
        )


def commit(out: Path, manifest: Manifest, moves: dict[str, str | None], manifest_stamp: str) -> None:
    """Move a finished job's files from the work folder into the set `out`, and write `manifest` last.

    Args:
        out: The set's folder.
        manifest: The finished manifest.
        moves: For each file of the set that changes, its name in the work folder, or None if it is to be deleted.
        manifest_stamp: The `file_stamp` that the old manifest had when the job began.
    """
    check_unchanged(out, manifest_stamp)
    work, sizes = out / WORK_FOLDER, file_sizes(out / WORK_FOLDER)
    new_files = [file for file in manifest.files if file.name in moves]
    if any(sizes.get(moves[file.name] or "") != file.bytes for file in new_files):
        raise another_writer(out)
    manifest.version = VERSION
    # Another job could overwrite files in an object store's work folder, which cannot be locked. So copy them to a
    # uniquely named folder, and verify them there.
    private = work / f"commit-{uuid.uuid4().hex}"

    def verify(file: StoredFile) -> None:
        source = verified = work / str(moves[file.name])
        if is_remote(out):
            copy_within_store(source, verified := private / file.name)
        check_work_file(source, sha256_of(verified), file)

    map_over(out, verify, new_files, usable_cores())
    if is_remote(out):
        save(private / MANIFEST, json.dumps(manifest.model_dump()) + "\n")
        deleted = [name for name, work_name in moves.items() if work_name is None]
        commit_to_bucket(out, private, [file.name for file in new_files], deleted, manifest_stamp)
    else:
        write_json(work / MANIFEST, manifest.model_dump())
        write_json(work / COMMIT, moves)
        finish_commit(out)


def finish_commit(out: Path) -> None:
    """Finish the commit that is recorded in the work folder, if there is one."""
    work = out / WORK_FOLDER
    if is_remote(out):
        finish_bucket_commit(out)
    elif (work / COMMIT).exists():
        for name, work_name in (read_json(work / COMMIT) | {MANIFEST: MANIFEST}).items():
            if work_name is None:
                remove_file(out / name)
            elif (work / work_name).exists():  # If not, an interrupted commit has already moved it.
                (work / work_name).replace(out / name)
        (work / COMMIT).unlink()
        remove_folder(work)


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _not_a_set(out: Path) -> UserError:
    return UserError(f"{out} already holds something that is not a shard set. Give a new or empty folder as --out.")
