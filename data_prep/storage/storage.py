"""`Storage` reads and writes the files under one folder or URL, and retries when the store is briefly unavailable."""

import asyncio
import base64
import errno
import hashlib
import io
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import xxhash

from longtail.common.errors import UserError, require_extra
from longtail.common.terminal import say
from longtail.common.urls import AZURE_SCHEMES, is_url, with_secrets, without_secrets
from longtail.data_prep.storage.http_client import HttpError, HttpFile, RangesNotSupported, run_in_background
from longtail.data_prep.storage.retries import ATTEMPTS, NoCredentials, error_kind, pause_or_raise, s3_error_code

TIMEOUT_SECONDS = 60
FIRST_RANGE_TIMEOUT_SECONDS = 10  # Training blocks on range requests, so a stalled first attempt is retried sooner.
BLOCK_BYTES = 8 << 20
RANGES_AT_ONCE = 128
CHECKSUM_ATTEMPTS = 3  # Bytes that fail their checksum may have been damaged only in transit.
SIGNATURE_SECONDS = 12 * 3600
PRESIGNED_FAILURE_LIMIT, PRESIGNING_BREAK_SECONDS = 2 * RANGES_AT_ONCE, 600
# For each URL scheme: the module that it needs, and the pip extra that installs that module.
_CLIENTS = {
    "s3": ("s3fs", "remote"),
    **dict.fromkeys(("http", "https"), ("aiohttp", "remote")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(AZURE_SCHEMES, ("adlfs", "azure")),
}

T = TypeVar("T")


class ByteRange(NamedTuple):
    """The position of one image in a tar, and the checksum that its bytes must have."""

    name: str
    offset: int
    length: int
    checksum: int

    def matches(self, data: bytes) -> bool:
        return xxhash.xxh3_64_intdigest(data) == self.checksum


class Storage:
    """Access to the files under a local folder, an fsspec URL such as `s3://`, or (read-only) an HTTP URL.

    Each method's `name` argument is a path relative to `location`, and "" means `location` itself. A request that still
    fails after its retries raises a `StorageError`, whose message never contains a URL's password or token.

    Args:
        location: A folder, a URL, or a remote path from `buckets.path_at`.
        attempts: How many times in a row a request may fail before it is given up.
        timeout: How many seconds to wait for an HTTP server to send any data.
        try_anonymous: Whether to retry without credentials if S3 refuses the first request, for public buckets.
    """

    def __init__(
        self, location: str | Path, attempts: int = ATTEMPTS, timeout: float | None = None, try_anonymous: bool = True
    ) -> None:
        self.shown = without_secrets(str(location))
        self._location: Any = with_secrets(location) if isinstance(location, str) else location
        self._attempts, self._timeout = attempts, timeout or TIMEOUT_SECONDS
        self._scheme = self.shown.partition("://")[0].lower() if is_url(self.shown) else "file"
        self._is_http = self._scheme in ("http", "https")
        if self._scheme in _CLIENTS:
            require_extra(*_CLIENTS[self._scheme])
        # A `UPath` has already chosen between credentials and anonymous access, so only a string URL may switch.
        self._may_turn_anonymous = try_anonymous and self._scheme == "s3" and isinstance(location, str)
        self.options: dict[str, Any] = {}  # These are passed to fsspec.
        self._http_files: dict[str, HttpFile] = {}
        self._presigned_failures, self._no_presigning_until = 0, 0.0

    def read(self, name: str = "", start: int = 0, end: int | None = None) -> bytes:
        """Return the file's bytes from `start` up to `end`, or fewer if the file ends first."""
        if not self._is_http:
            return self._request("read", name, partial(_read, start=start, end=end))
        content = io.BytesIO()
        self.download(name, content, math.inf if end is None else end)
        return content.getvalue()[start:end]

    def download(
        self, name: str, target: IO[bytes], limit: float = math.inf, cancel: threading.Event | None = None
    ) -> None:
        """Append the file to `target`, continuing at `target.tell()`.

        It stops early if `target` grows beyond `limit` bytes, or if `cancel` is set.
        """
        cancel = cancel or threading.Event()

        def copy_blocks(system: Any, path: str) -> None:
            with system.open(path, "rb") as file:
                if target.tell():
                    file.seek(target.tell())
                while target.tell() <= limit and (block := file.read(BLOCK_BYTES)) and not cancel.is_set():
                    target.write(block)
                    target.flush()

        failures = 0
        while not cancel.is_set():
            start = target.tell()
            try:
                if self._is_http:
                    download = HttpFile(self._url(name)).download(target, limit, self._timeout, cancel)
                    return run_in_background(download).result()
                return self._call(name, copy_blocks)
            except Exception as error:
                failures = 0 if target.tell() > start else failures + 1  # Progress resets the count of failures.
                cancel.wait(self._pause_or_raise("read", name, error, failures))

    def read_ranges(self, ranges: Iterable[ByteRange]) -> Future[dict[ByteRange, bytes]]:
        """Start reading many small ranges at once. Each is checked against its checksum."""

        async def read_all(parts: tuple[ByteRange, ...]) -> dict[ByteRange, bytes]:
            tasks = [asyncio.ensure_future(self._read_checked(part)) for part in parts]
            try:
                return dict(zip(parts, await asyncio.gather(*tasks), strict=True))
            finally:
                for task in tasks:
                    task.cancel()

        return run_in_background(read_all(tuple(ranges)))

    def info(self, name: str = "") -> dict[str, Any] | None:
        """Return fsspec's description of a file or folder, or None if it does not exist."""

        def info(system: Any, path: str) -> dict[str, Any] | None:
            with suppress(FileNotFoundError):
                return system.info(path)
            return None

        return self._request("reach", name, info)

    def list(self, name: str = "") -> dict[str, dict[str, Any]]:
        """Return the `info` of everything directly inside a folder, by name. Names of folders end in a slash."""

        def children(system: Any, folder: str) -> dict[str, dict[str, Any]]:
            found = {}
            with suppress(FileNotFoundError):
                for info in system.ls(folder, detail=True):
                    # The "create folder" button of a cloud console makes an empty object with the folder's own name.
                    # Skip that object.
                    if child := info["name"].removeprefix(folder).strip("/"):
                        found[f"{child}/" if info["type"] == "directory" else child] = info
            return found

        return self._request("list", name, children)

    def glob(self, pattern: str) -> Sequence[str]:
        """Return the paths that match a pattern. Both are in fsspec's form, such as `bucket/train-*.tar`."""
        return self._request("list", "", lambda system, _: system.glob(pattern))

    def put(self, name: str, file: Path, overwrite: bool = True) -> None:
        """Upload a local file. If `overwrite` is false and the target exists, it is kept and no error is raised."""

        def upload(system: Any, path: str) -> None:
            system.put_file(str(file), path)

        def create(system: Any, path: str) -> None:
            try:
                system.pipe_file(path, file.read_bytes(), mode="create")
            except OSError as error:
                if system.exists(path):
                    return
                if error.errno != errno.ENOSYS:
                    raise
                upload(system, path)  # Some S3-compatible stores have no conditional writes.

        self._request("write to", name, upload if overwrite else create)

    def copy(self, name: str, target: Path) -> None:
        """Copy a file to a remote path in the same store, without passing its bytes through this machine."""
        target_path = Storage(target)._locate("")[1]

        def copy(system: Any, path: str) -> None:
            if self._scheme == "s3":
                try:  # Ask S3 to compute and store the copy's SHA-256, so that `sha256` does not have to download it.
                    return system.cp_file(path, target_path, ChecksumAlgorithm="SHA256")
                except OSError as error:
                    if error.errno not in (errno.ENOSYS, errno.EINVAL):  # Some S3-compatible stores lack checksums.
                        raise
            return system.cp_file(path, target_path)

        self._request("copy", name, copy)

    def sha256(self, name: str = "") -> str:
        """Return the file's SHA-256. The file is downloaded only if the store has no checksum recorded for it."""

        def checksum(system: Any, path: str) -> str:
            if self._scheme == "s3":
                bucket, key, _ = system.split_path(path)
                head = system.call_s3("head_object", Bucket=bucket, Key=key, ChecksumMode="ENABLED")
                # A multipart upload's checksum ends in "-" and a count, and is not that of the whole file.
                if (stored := head.get("ChecksumSHA256")) and "-" not in stored:
                    return base64.b64decode(stored).hex()
            with system.open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return self._request("read", name, checksum)

    def remove(self, name: str = "", recursive: bool = False) -> None:
        """Delete a file, or with `recursive` a folder, if it exists."""

        def remove(system: Any, path: str) -> None:
            with suppress(FileNotFoundError):
                if recursive:
                    system.rm(path, recursive=True)
                else:
                    system.rm_file(path)

        self._request("delete", name, remove)

    def _request(self, action: str, name: str, operation: Callable[[Any, str], T]) -> T:
        """Return `operation(file system, path)`, with retries. `action` is the verb for error messages."""
        failures = 0
        while True:
            try:
                return self._call(name, operation)
            except Exception as error:  # Each fsspec back end has its own exception types.
                failures += 1
                time.sleep(self._pause_or_raise(action, name, error, failures))

    def _call(self, name: str, operation: Callable[[Any, str], T]) -> T:
        """Call `operation(file system, path)` once, without retries.

        The first successful request fixes whether an S3 bucket is accessed with credentials or anonymously. If the
        credentials go missing later, the request is retried and never falls back to anonymous access.
        """
        may_turn_anonymous = self._may_turn_anonymous
        try:
            result = operation(*self._locate(name))
        except Exception as error:
            if not may_turn_anonymous or not (isinstance(error, PermissionError) or error_kind(error) is NoCredentials):
                raise
            try:
                result = operation(*self._locate(name, anon=True))
            except PermissionError:
                raise error from None
            self.options = {"anon": True}
        self._may_turn_anonymous = False
        return result

    def _locate(self, name: str, **options: Any) -> tuple[Any, str]:
        """Return the fsspec file system, and the file's path in it."""
        import fsspec

        location = self._location
        if hasattr(location, "storage_options"):
            system = fsspec.filesystem(location.protocol, **location.storage_options | options)
            return system, f"{location.path.rstrip('/')}/{name}".rstrip("/")
        if not is_url(self.shown):
            return fsspec.filesystem("file"), str(Path(location, name).absolute())
        return fsspec.url_to_fs(self._url(name), **self.options | options)

    def _url(self, name: str) -> str:
        base, mark, query = str(self._location).partition("?")
        return f"{base.rstrip('/')}/{name}{mark}{query}" if name else str(self._location)

    async def _read_checked(self, part: ByteRange) -> bytes:
        failures = mismatches = 0
        async with _range_limit(asyncio.get_running_loop()):
            while mismatches < CHECKSUM_ATTEMPTS:
                timeout = self._timeout if failures else FIRST_RANGE_TIMEOUT_SECONDS
                try:
                    data = await self._read_range_once(part, timeout)
                except Exception as error:
                    failures += 1
                    await asyncio.sleep(self._pause_or_raise("read", part.name, error, failures))
                    continue
                if part.matches(data):
                    return data
                mismatches += 1
        raise UserError(
            f"{part.name} in {self.shown} is damaged, or has changed since this command began: "
            f"the image at byte {part.offset:,} does not match its checksum."
        )

    async def _read_range_once(self, part: ByteRange, timeout: float) -> bytes:
        """Read one byte range, without retries.

        S3 is read through presigned HTTP URLs where possible, because s3fs uses several times more CPU per request.
        """
        name, start, length, _ = part
        if self._is_http:
            if name not in self._http_files:
                self._http_files[name] = HttpFile(self._url(name))
            return await self._http_files[name].read_range(start, length, timeout)
        if self._scheme == "s3" and time.monotonic() >= self._no_presigning_until:
            try:
                if file := self._http_files.get(name) or self._presign(name):
                    data = await file.read_range(start, length, timeout)
                    self._presigned_failures = 0
                    return data
            except Exception as error:
                # Fall back to s3fs below, which raises if the problem is not specific to presigned URLs.
                self._note_presigned_failure(name, error)
        return await _in_thread(lambda: self._call(name, partial(_read, start=start, end=start + length)))

    def _presign(self, name: str) -> HttpFile | None:
        # By default botocore presigns with a signature version that newer buckets refuse.
        signing = {} if self.options.get("anon") else {"config_kwargs": {"signature_version": "s3v4"}}
        system, path = self._locate(name, **signing)
        if system.requester_pays:  # s3fs's presigned URLs lack the header that accepts the charges.
            self._no_presigning_until = math.inf
            return None
        self._http_files[name] = HttpFile(system.sign(path, SIGNATURE_SECONDS))
        return self._http_files[name]

    def _note_presigned_failure(self, name: str, error: Exception) -> None:
        self._http_files.pop(name, None)  # The signature may have expired, so the next read signs again.
        self._presigned_failures += 1
        if self._presigned_failures == PRESIGNED_FAILURE_LIMIT:
            self._presigned_failures, self._no_presigning_until = 0, time.monotonic() + PRESIGNING_BREAK_SECONDS
            say(
                f"warning: Presigned URLs fail for {self.shown}: {self._cause(error)}. Reading through s3fs, which "
                "takes more CPU time. Is AWS_DEFAULT_REGION the bucket's region?"
            )

    def _pause_or_raise(self, action: str, name: str, error: Exception, failures: int) -> float:
        if error_kind(error) is NoCredentials:
            # An S3 client caches its credentials, so discard the cached clients to make the retry load them again.
            self._locate(name)[0].clear_instance_cache()
        where = f"{self.shown.rstrip('/')}/{name}" if name else self.shown
        return pause_or_raise(error, f"Cannot {action} {where}: {self._cause(error)}.", failures, self._attempts)

    def _cause(self, error: Exception) -> str:
        """Say why a request failed, without repeating a URL's secrets."""
        if isinstance(error, HttpError):
            if error.status == 403 and re.search("[?&]X-(Amz|Goog)-Signature=", str(self._location)):
                return (
                    f"{error}. A presigned URL opens one file, and a set has many. "
                    "Give it as s3:// or gs://, with credentials"
                )
            return str(error)
        if isinstance(error, RangesNotSupported):
            return str(error)
        if self._scheme == "s3" and error_kind(error) is NoCredentials:
            return "no valid credentials were found. Check your AWS credentials"
        if self._scheme == "s3" and isinstance(error, PermissionError):
            return (
                "access is denied. Check your AWS credentials. "
                "If it is a requester-pays bucket, set FSSPEC_S3_REQUESTER_PAYS=true to accept the charges"
            )
        if self.shown == str(self._location) and not self._is_http:
            return without_secrets(f"{type(error).__name__} {error}")
        # The client's own message may quote the URL, or a signed URL that the request was redirected to.
        root: BaseException = error
        while inner := root.__cause__ or root.__context__:
            root = inner
        return getattr(root, "strerror", None) or type(root).__name__


def _read(system: Any, path: str, start: int, end: int | None) -> bytes:
    """Read a byte range with one request. Using `open` instead would read megabytes ahead."""
    try:
        return system.cat_file(path, start=start, end=end)
    except Exception as error:
        # A range request on an empty file is an error, which S3, Google Cloud and Azure each report differently.
        if s3_error_code(error) == "InvalidRange" or 416 in (getattr(error, key, 0) for key in ("code", "status_code")):
            return b""
        raise


@cache
def _range_limit(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Return the semaphore that limits how many range requests this process has in flight."""
    return asyncio.Semaphore(RANGES_AT_ONCE)


def _in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run `work` on a daemon thread. An executor would block the program's exit until a stalled server answers."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
