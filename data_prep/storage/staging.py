"""Opening a shard set from a path or a URL, and copying it to the node's local disk if necessary."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from longtail.common.errors import UserError
from longtail.common.files import AnyPath, local_path
from longtail.common.machine import cache_folder
from longtail.common.terminal import say
from longtail.common.urls import is_url, without_secrets
from longtail.data_prep.dataset.manifest import MANIFEST, Manifest, parse_manifest, read_manifest
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.cache_dir import CacheDir, copies
from longtail.data_prep.storage.retries import DISK_FULL, NotFound, Unavailable
from longtail.data_prep.storage.set_copy import NoRoom, SetCopy, copy_folder, is_whole_copy
from longtail.data_prep.storage.storage import Storage

SCRATCH_VARIABLE = "LONGTAIL_SCRATCH"  # A batch script sets this to a folder on the node's own disk.
TRAINING_SPLITS = ("train", "val", "test")
LARGEST_MANIFEST_BYTES = 256 << 20
MANIFEST_ATTEMPTS = 5  # The URL may be mistyped, so the manifest gets fewer attempts than the other files.
# If a cached copy exists to fall back on, use fewer retries and a shorter timeout.
ATTEMPTS_WITH_A_COPY, TIMEOUT_WITH_A_COPY_SECONDS = 2, 10


@dataclass(frozen=True)
class DataSource:
    """A shard set's location and its cache settings, bundled so that they can be passed around together.

    Attributes:
        location: The set's folder, or its `http(s)://`, `s3://` or other fsspec URL.
        cache: The folder that holds copies of sets. Without it a local set is read in place, and a remote set is
            copied to the user's cache folder.
        cache_gb: The maximum size of the cached copy, in GB. By default it may use most of the free disk space.
            Images that do not fit are read from `location`.
    """

    location: str
    cache: Path | None = None
    cache_gb: float | None = None

    @classmethod
    def of(cls, data: object, cache: AnyPath | None = None, cache_gb: float | None = None) -> Self:
        """Check and convert a user's arguments. `data` is a path, a URL or an open `ShardSet`."""
        return cls(set_location(data), None if cache is None else local_path(cache, "--cache"), cache_gb)

    def open(self, splits: Collection[str] | None = None) -> ShardSet:
        """Open the set, and cache `splits` (by default all) before returning. Other splits are cached on first use."""
        return open_set(self.location, self.cache, splits, self.cache_gb)

    def manifest(self) -> Manifest:
        """Return the set's manifest without copying any images. A local set is also checked for missing files."""
        return checked_manifest(self.location, self.cache)

    def open_for_training(self, manifest: Manifest | None = None) -> ShardSet:
        """Open the set for training. Inside a batch job, it is copied to the node's scratch disk.

        If `manifest` is given, that version of the set is opened.
        """
        return open_job_set(self.location, self.cache, manifest, self.cache_gb)


def set_location(data: object) -> str:
    """Return the folder or URL of the set that a user passed as `data`."""
    if isinstance(data, ShardSet):
        return data.location
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"data must be a shard set, or its folder or URL, not a {type(data).__name__}. Make one with "
            "longtail.shard(SOURCE, out=FOLDER), from class folders or a table of paths and labels."
        )
    return os.fspath(data)


def open_set(
    location: str, cache: AnyPath | None = None, splits: Collection[str] | None = None, cache_gb: float | None = None
) -> ShardSet:
    """Open the set at a path or a URL. A remote set is always cached locally, and a local set only with `cache`.

    Args:
        location: A set's folder, or its `http(s)://`, `s3://` or other fsspec URL.
        cache: The folder that holds copies. For a URL the default is `cache_folder()`.
        splits: The splits to copy before returning, by default all. Any other split is copied when it is first read.
        cache_gb: The maximum size of the copy in GB, by default what fits. The rest is read from `location`.

    Raises:
        UserError: The set cannot be reached or is damaged, or not even its index fits in the cache.
    """
    if cache is None and not is_url(location):
        return ShardSet(location)
    folder = local_path(cache or cache_folder(), "--cache")
    copy = SetCopy(location, _current_manifest(location, [folder], splits), folder, cache_gb)
    copy.fetch(copy.manifest.splits if splits is None else splits)
    return copy


def open_job_set(
    data: str, cache: Path | None, manifest: Manifest | None = None, cache_gb: float | None = None
) -> ShardSet:
    """Open a set for training, and cache its train, val and test splits if necessary.

    If `manifest` is given and the cached copy is complete, the remote store is not contacted. Inside a batch job,
    `cache` defaults to the node's scratch disk, and unused sets that earlier jobs left there are deleted.
    """
    scratch = None if cache else os.environ.get(SCRATCH_VARIABLE)
    if not (cache or scratch or cache_gb or is_url(data)):
        return ShardSet(data)
    manifest, copy = manifest or checked_manifest(data, cache), None
    if scratch and is_url(data) and is_whole_copy(home_copy := copy_folder(manifest, cache_folder()), TRAINING_SPLITS):
        data = str(home_copy)  # Compute nodes may have no network, so copy from the cache in the home folder.
    try:
        copy = SetCopy(data, manifest, local_path(cache or scratch or cache_folder(), "--cache"), cache_gb)
        copy.fetch(TRAINING_SPLITS, evict=bool(scratch))
    except (NoRoom, OSError) as error:  # A disk quota is noticed only when a write fails.
        is_full = isinstance(error, NoRoom) or error.errno in DISK_FULL
        if is_url(data) or not (scratch and is_full):
            raise
        if copy is not None:
            copy.cache_dir.release()
            copy.cache_dir.remove_if_unused()
        say(f"{scratch} has no room for the set, so it is read in place.")
        return ShardSet(data)
    return copy


def fetch_manifest(location: str, attempts: int = MANIFEST_ATTEMPTS, timeout: float | None = None) -> Manifest:
    if not is_url(location):
        return read_manifest(Path(location))
    store = Storage(location, attempts, timeout)
    content = store.read(MANIFEST, end=LARGEST_MANIFEST_BYTES + 1)
    if len(content) > LARGEST_MANIFEST_BYTES:
        raise UserError(f"{store.shown} is not a shard set: its {MANIFEST} is over {LARGEST_MANIFEST_BYTES >> 20} MiB.")
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        raise UserError(f"{store.shown} is not a shard set: its {MANIFEST} is not JSON. Is it a login page?") from None
    return parse_manifest(stored, store.shown)


def _current_manifest(location: str, caches: list[Path], splits: Collection[str] | None) -> Manifest:
    """Fetch the set's manifest. If the store cannot be reached, use the manifest of a complete cached copy instead."""
    origin = without_secrets(location).rstrip("/")
    known = [copy for cache in caches for copy in copies(cache) if CacheDir(copy).origin.rstrip("/") == origin]
    known.sort(key=lambda copy: CacheDir(copy).last_used, reverse=True)
    whole = next((copy for copy in known if is_whole_copy(copy, splits)), None) if is_url(location) else None
    if whole is None:
        return fetch_manifest(location)
    try:
        return fetch_manifest(location, ATTEMPTS_WITH_A_COPY, TIMEOUT_WITH_A_COPY_SECONDS)
    except NotFound:
        # The set was deleted. Mark its cached copies, so that they are not used as a fallback in a later outage.
        for copy in known:
            CacheDir(copy).record_origin(f"{origin} (deleted)")
        raise
    except Unavailable as error:
        say(f"warning: {error} Using the copy in {whole}, which lacks any later change to the set.")
        return read_manifest(whole)


def checked_manifest(data: str, cache: Path | None = None) -> Manifest:
    """Return the manifest to train on. For a local set, first check that no file is missing or truncated."""
    if is_url(data):
        scratch = [Path(os.environ[SCRATCH_VARIABLE])] if os.environ.get(SCRATCH_VARIABLE) else []
        return _current_manifest(data, [cache] if cache else [*scratch, cache_folder()], TRAINING_SPLITS)
    shard_set = ShardSet(data)
    for split in shard_set.manifest.splits:
        shard_set.split(split)
    return shard_set.manifest
