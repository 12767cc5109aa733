"""The folder that a job writes to: what it holds already, and the last, short step that changes it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from longtail.common.errors import UserError
from longtail.common.files import file_sha256, is_remote, locked, read_json, write_atomically, write_json
from longtail.data_prep.dataset.manifest import MANIFEST, WORK_FOLDER, Manifest, Storage, StoredFile, read_manifest
from longtail.data_prep.dataset.migrations import VERSION
from longtail.data_prep.dataset.shard_set import Split
from longtail.data_prep.sources.catalog import file_stamp
from longtail.data_prep.storage.buckets import file_sizes, is_folder, map_over, move, remove_files, remove_folder
from longtail.data_prep.storage.staging import open_set

COMMIT, NOTE = "commit.json", "README"
_SOURCES = ".sources.jsonl"
_SET_FILE = re.compile(r"[a-z0-9_-]+(-\d{6}\.tar|\.beton|\.(index|signatures|groups)\.npy|\.sources\.jsonl)")


def existing_manifest(out: Path, storage: Storage | None) -> Manifest:
    """An empty one for a new set, and for a set whose manifest is lost."""
    if out.exists() and not is_folder(out):
        raise _not_a_set(out)
    names = file_sizes(out).keys() - {WORK_FOLDER}
    is_remains = any(name.endswith(_SOURCES) for name in names) and all(map(_SET_FILE.fullmatch, names - {MANIFEST}))
    if MANIFEST not in names or (is_remains and not _is_json(out / MANIFEST)):
        if names and not is_remains:
            raise _not_a_set(out)
        return Manifest(storage=storage or "wds")
    manifest = read_manifest(out)
    if storage not in (None, manifest.storage):
        raise UserError(
            f"{out} is stored as {manifest.storage}. To convert it: longtail shard {out} --format {storage} --out NEW"
        )
    return manifest


def damaged_splits(out: Path, manifest: Manifest, names: list[str], read: bool) -> list[str]:
    """By their files' sizes, and with `read` by their checksums. Tars are not fetched from a store for that."""
    sizes = file_sizes(out) if names else {}

    def is_intact(file: StoredFile) -> bool:
        is_read = read and not (is_remote(out) and file.name.endswith(".tar"))
        return sizes.get(file.name) == file.bytes and (not is_read or file_sha256(out / file.name) == file.sha256)

    return [name for name in names if not all(map(is_intact, manifest.splits[name].files))]


def existing_splits(out: Path, manifest: Manifest) -> list[Split]:
    if is_remote(out) and manifest.splits:
        return list(map(open_set(str(out), cache_gb=0).split, manifest.splits))
    return [Split(out, name, record) for name, record in manifest.splits.items()]


@contextmanager
def working_in(out: Path, manifest_stamp: str, as_part: bool) -> Iterator[Path]:
    """The work folder, which only parts may use together. A store has no locks to see to that."""
    work, busy = out / WORK_FOLDER, f"Another `longtail shard` is writing to {out}."
    if not is_remote(out):
        work.mkdir(parents=True, exist_ok=True)
    with nullcontext() if is_remote(out) else locked(work / "lock", busy, shared=as_part):
        check_unchanged(out, manifest_stamp)
        try:  # before any work is spent
            write_atomically(work / NOTE, "The work of an unfinished `longtail shard`.\n")
        except OSError as error:
            raise UserError(f"Cannot write to {out}: {error.strerror or error}") from None
        yield work


def check_unchanged(out: Path, manifest_stamp: str) -> None:
    if file_stamp(out / MANIFEST) != manifest_stamp:
        raise UserError(f"Another `longtail shard` has just changed {out}. Run this command again.")


def check_replaceable(out: Path, manifest: Manifest, name: str) -> None:
    """A split that no manifest lists may be written over only by one of the same images."""
    record = manifest.splits[name]
    if not file_sizes(out).keys().isdisjoint(file.name for file in record.files):
        listed = out / record.sources.name
        if not listed.exists() or file_sha256(listed) != record.sources.sha256:
            raise UserError(
                f"{out} has the files of a '{name}' split of other images, but no manifest for them. Give a new --out."
            )


def commit(out: Path, manifest: Manifest, moves: dict[str, str | None]) -> None:
    """`moves` gives each changed file's name in the work folder, or None if it is to go."""
    sizes = file_sizes(out / WORK_FOLDER)
    if any(sizes.get(moves[file.name] or "") != file.bytes for file in manifest.files if file.name in moves):
        raise UserError(f"Something else has written to {out / WORK_FOLDER}. Run this command again, by itself.")
    manifest.version = VERSION
    write_json(out / WORK_FOLDER / MANIFEST, manifest.model_dump())
    write_json(out / WORK_FOLDER / COMMIT, moves)
    finish_commit(out)


def finish_commit(out: Path) -> None:
    """Move the finished files into place, the manifest last. After a kill this runs again."""
    work = out / WORK_FOLDER
    if not (work / COMMIT).exists():
        return
    moves, waiting = read_json(work / COMMIT), file_sizes(work)
    remove_files(out, [name for name, work_name in moves.items() if work_name is None])
    map_over(out, lambda name: move(work / moves[name], out / name), [name for name in moves if moves[name] in waiting])
    if MANIFEST in waiting:
        move(work / MANIFEST, out / MANIFEST)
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
