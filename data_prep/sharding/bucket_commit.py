"""Committing a set to an object store, which has neither locks nor renames.

Two `shard` commands that write to one location cannot corrupt the set, for three reasons:

- Files are copied into the set only from a private folder, in which their checksums have been verified.
- Only one commit can run at a time, because its record (`commit.json`) is created with a conditional write.
- A commit is applied only if the set's manifest has not changed since the command started.
"""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from longtail.common.errors import UserError
from longtail.data_prep.dataset.manifest import MANIFEST, WORK_FOLDER
from longtail.data_prep.sources.catalog import file_stamp
from longtail.data_prep.storage.buckets import map_over, saving, sha256_of
from longtail.data_prep.storage.retries import NotFound
from longtail.data_prep.storage.storage import Storage

COMMIT = "commit.json"
_RECORD = f"{WORK_FOLDER}/{COMMIT}"


class CommitRecord(BaseModel):
    folder: str  # The staging folder that only this commit uses, relative to the set.
    copied: list[str]
    deleted: list[str]
    old_manifest_stamp: str
    new_manifest_sha256: str


def another_writer(out: Path) -> UserError:
    return UserError(f"Another `longtail shard` is writing to {out}. When it has ended, run this command again.")


def commit_to_bucket(out: Path, private: Path, copied: list[str], deleted: list[str], manifest_stamp: str) -> None:
    """Copy the verified files and the manifest from the staging folder `private` into the set `out`.

    Raises if another command commits to `out` first.
    """
    record = CommitRecord(
        folder=f"{WORK_FOLDER}/{private.name}",
        copied=copied,
        deleted=deleted,
        old_manifest_stamp=manifest_stamp,
        new_manifest_sha256=sha256_of(private / MANIFEST),
    )
    with saving(out / _RECORD, overwrite=False) as file:
        file.write_text(record.model_dump_json())
    if _read_record(out) == record:
        _apply(out, record)
    # Check the result and not who wrote it: another command may have completed this commit for us.
    if not _is_published(out, record):
        Storage(private).remove(recursive=True)
        raise another_writer(out)


def finish_bucket_commit(out: Path) -> None:
    """Complete a commit that a killed command left unfinished.

    This is safe even if that command is in fact still running, because both then copy the same files.
    """
    if record := _read_record(out):
        _apply(out, record)


def _read_record(out: Path) -> CommitRecord | None:
    try:
        return CommitRecord.model_validate_json(Storage(out).read(_RECORD))
    except NotFound:
        return None
    except ValidationError:
        raise UserError(
            f"{out / _RECORD} is damaged, or another release of longtail wrote it. Finish the set with the release "
            "that began it, or give a new --out."
        ) from None


def _apply(out: Path, record: CommitRecord) -> None:
    storage = Storage(out)

    def publish(name: str) -> None:
        storage.copy(f"{record.folder}/{name}", out / name)

    if file_stamp(out / MANIFEST) == record.old_manifest_stamp:
        try:
            map_over(out, publish, record.copied)
            map_over(out, storage.remove, record.deleted)
            publish(MANIFEST)
        except NotFound:  # Another command has finished this commit and removed the private folder.
            if _read_record(out) == record:
                storage.remove(_RECORD)
            return
    # Delete the staged manifest before the commit record. Otherwise a slow process that is also applying this commit
    # could copy that manifest over the manifest of a later commit.
    storage.remove(f"{record.folder}/{MANIFEST}")
    if _read_record(out) == record:
        storage.remove(_RECORD)
        storage.remove(WORK_FOLDER if _is_published(out, record) else record.folder, recursive=True)


def _is_published(out: Path, record: CommitRecord) -> bool:
    try:
        return sha256_of(out / MANIFEST) == record.new_manifest_sha256
    except NotFound:
        return False
