"""Copying a shard set from a URL or a shared file system to a node's own disk."""

import hashlib
import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from longtail.common.errors import UserError, require_extra
from longtail.common.files import atomic_writer, digest, locked, write_json
from longtail.common.terminal import say
from longtail.data_prep.manifest import MANIFEST, Manifest, StoredFile, parse_manifest, read_manifest
from longtail.data_prep.shard_set import ShardSet

PARALLEL_COPIES = 8
BLOCK_BYTES = 8 << 20
# Set by a batch script: where to copy the set if there is room.
SCRATCH_VARIABLE = "LONGTAIL_SCRATCH"
FREE_SHARE = 0.9  # a copy may take this much of the free space
BACK_ENDS = {"http": "aiohttp", "https": "aiohttp", "s3": "s3fs"}


def is_url(location: str) -> bool:
    return "://" in location


def open_set(location: str, cache: Path | None = None, only_if_room: bool = False) -> ShardSet:
    """The set at a path or an fsspec URL, through a checked copy in `cache` if given. A URL is always copied."""
    if cache is None:
        if not is_url(location):
            return ShardSet(location)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"
    manifest = fetch_manifest(location)
    folder = cache / digest(manifest.model_dump())
    if (folder / MANIFEST).exists():
        return ShardSet(folder)
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)  # a node's scratch disk is shared with other people
    with locked(folder / ".lock", busy="", patience=math.inf):
        if (folder / MANIFEST).exists():
            return ShardSet(folder)
        missing = [file for file in manifest.files if not (folder / file.name).exists()]
        needed = sum(file.bytes for file in missing)
        if needed > FREE_SHARE * shutil.disk_usage(folder).free:
            if only_if_room and not is_url(location):
                say(f"{cache} has no room for the set, so it is read where it lies.")
                return ShardSet(location)
            raise UserError(f"{cache} has no room for the set's {needed / 1e9:.1f} GB. Give another --cache.")
        say(f"Copying {needed / 1e6:,.0f} MB from {_without_secrets(location)} to {folder}")
        with ThreadPoolExecutor(PARALLEL_COPIES) as pool:
            list(pool.map(lambda file: _copy(location, file, folder), missing))
        write_json(folder / MANIFEST, manifest.model_dump())
    return ShardSet(folder)


def fetch_manifest(location: str) -> Manifest:
    if not is_url(location):
        return read_manifest(Path(location))
    if back_end := BACK_ENDS.get(urlsplit(location).scheme):
        require_extra(back_end, "remote")
    try:
        with _open(location, MANIFEST) as file:
            stored = json.load(file)
    except Exception as error:  # each back end has errors of its own
        raise _unreachable(location, MANIFEST, error) from None
    return parse_manifest(stored, _without_secrets(location))


def _open(location: str, name: str) -> IO[bytes]:
    if not is_url(location):
        return (Path(location) / name).open("rb")
    import fsspec

    base, mark, query = location.partition("?")
    file_system, path = fsspec.url_to_fs(f"{base.rstrip('/')}/{name}{mark}{query}")
    # Block size 0 streams over HTTP, so that the server need not answer range requests.
    return file_system.open(path, "rb", block_size=0 if location.startswith("http") else None)


def _copy(location: str, file: StoredFile, folder: Path) -> None:
    checksum = hashlib.sha256()
    with atomic_writer(folder / file.name) as target:
        try:
            with _open(location, file.name) as source:
                while target.tell() <= file.bytes and (block := source.read(BLOCK_BYTES)):
                    checksum.update(block)
                    target.write(block)
        except Exception as error:
            raise _unreachable(location, file.name, error) from None
        if checksum.hexdigest() != file.sha256:
            raise UserError(f"{file.name} in {_without_secrets(location)} is damaged: it does not match its checksum.")


def _unreachable(location: str, name: str, error: Exception) -> UserError:
    shown = _without_secrets(location)
    # A back end's own message may repeat the URL, password included.
    cause = str(error) if shown == location else ""
    return UserError(f"Cannot copy {name} from {shown}: {type(error).__name__} {cause}")


def _without_secrets(location: str) -> str:
    if not is_url(location):
        return location
    parts = urlsplit(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def checked_manifest(data: str) -> Manifest:
    """The set's manifest, once it is seen that no file of a local set is missing or cut short."""
    if is_url(data):
        return fetch_manifest(data)
    shard_set = ShardSet(data)
    for split in shard_set.manifest.splits:
        shard_set.split(split)
    return shard_set.manifest


def open_job_set(data: str, cache: Path | None) -> ShardSet:
    if cache is None and (scratch := os.environ.get(SCRATCH_VARIABLE)):
        return open_set(data, Path(scratch), only_if_room=True)
    return open_set(data, cache)
