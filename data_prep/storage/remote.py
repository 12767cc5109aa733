"""Reading a set's files from a path or a URL, through a store that may be slow, busy or briefly away."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from longtail.common.errors import UserError, require_extra
from longtail.common.terminal import say
from longtail.common.urls import is_url, without_secrets

# A batch job's arguments name URLs without their secrets, and this variable holds the whole of each on a line.
SECRET_URL_VARIABLE = "LONGTAIL_SECRET_URL"
SILENCE_SECONDS = 60
ATTEMPTS = 9  # in a row that bring no new byte: three minutes of pauses
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
LONGEST_RETRY_AFTER_SECONDS = 300
HTTP_BLOCK_BYTES = 256 << 10  # a broken connection loses at most this much
BLOCK_BYTES = 8 << 20
SIGNATURE_SECONDS = 12 * 3600
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
UNSIGNED: dict[str, Any] = {"anon": True}  # a public bucket serves such requests, whatever the credentials
LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ImportError, ValueError)


class StoreFailure(UserError):
    """The store did not give a file."""


class _TransientFailure(StoreFailure):
    """Worth another attempt."""

    retry_after = 0.0  # seconds, as the server asked


def refuses_credentials(error: Exception) -> bool:
    return isinstance(error, PermissionError) or type(error).__name__ == "NoCredentialsError"


def with_secrets(location: str) -> str:
    """The whole URL that a batch job's argument stands for. Any other location stays as it is."""
    whole = os.environ.get(SECRET_URL_VARIABLE, "").splitlines()
    return next((secret for secret in whole if without_secrets(secret) == location), location)


class Store:
    """The folder or URL that holds a set's files. No message of it repeats a URL's secrets."""

    def __init__(self, location: str, attempts: int = ATTEMPTS, silence: float | None = None) -> None:
        self._attempts, self._silence = attempts, silence or SILENCE_SECONDS
        self._location = with_secrets(location)
        self.shown = without_secrets(location)
        self._scheme = location.partition("://")[0].lower() if is_url(location) else None
        self.speaks_http = self._scheme in ("http", "https", "s3")
        self._options: dict[str, Any] = {}
        self._speaker, self._speaks_until = 0, 0.0
        if self._scheme:
            require_extra({"http": "requests", "https": "requests", "s3": "s3fs"}.get(self._scheme, "fsspec"), "remote")

    def append(self, name: str, target: IO[bytes], limit: int, cancel: threading.Event | None = None) -> None:
        """Write the file `name`, from byte `target.tell()` on, until it ends, passes `limit` or is cancelled."""
        cancel = cancel or threading.Event()

        def attempt() -> bool:
            start = target.tell()
            try:
                with closing(self._blocks(name, start)) as blocks:  # type: ignore[type-var]
                    while target.tell() <= limit and (block := next(blocks, b"")) and not cancel.is_set():
                        target.write(block)
                        target.flush()
            except _TransientFailure:
                if target.tell() == start:
                    raise
                return False  # it got further, so the count of attempts starts again
            return True

        while not self._retrying(cancel)(lambda: cancel.is_set() or attempt()):
            pass

    def read_range(self, name: str, start: int, end: int, cancel: threading.Event | None = None) -> bytes:
        """The bytes of the file `name` from `start` to before `end`. Fewer if it ends first, and none if cancelled."""
        cancel = cancel or threading.Event()
        return self._retrying(cancel)(lambda: b"" if cancel.is_set() else b"".join(self._blocks(name, start, end)))

    def http_url(self, name: str) -> str:
        """Where a plain HTTP client can read the file, if `speaks_http`. It may hold secrets."""
        if self._scheme != "s3":
            return self._url(name)
        # Left to itself, botocore presigns by a scheme that newer buckets refuse.
        options = {"config_kwargs": {"signature_version": "s3v4"}}
        return self._through_fsspec(name, lambda system, path: system.sign(path, SIGNATURE_SECONDS), options)

    def _retrying(self, cancel: threading.Event) -> Retrying:
        return Retrying(
            retry=retry_if_exception_type(_TransientFailure),
            stop=stop_after_attempt(self._attempts),
            wait=_pause,
            before_sleep=self._say_pause,
            sleep=cancel.wait,  # type: ignore[arg-type]
            reraise=True,
        )

    def _say_pause(self, state: RetryCallState) -> None:
        """Of many reads that fail together, one speaks."""
        assert state.outcome
        if self._speaker == threading.get_ident() or time.monotonic() > self._speaks_until:
            self._speaker, self._speaks_until = threading.get_ident(), time.monotonic() + state.upcoming_sleep
            say(f"{state.outcome.exception()} Trying again in {state.upcoming_sleep:.0f} s.")

    def _blocks(self, name: str, start: int, end: int | None = None) -> Iterator[bytes]:
        try:
            if self._scheme in ("http", "https"):
                yield from self._http_blocks(name, start, end)
            elif end is not None and self._scheme:  # an open file would read megabytes ahead
                yield self._through_fsspec(name, lambda system, path: system.cat_file(path, start=start, end=end))
            else:
                with self._open(name) as file:
                    if start:
                        file.seek(start)
                    yield from iter(partial(file.read, BLOCK_BYTES), b"") if end is None else [file.read(end - start)]
        except UserError:
            raise
        except Exception as error:  # each back end has errors of its own
            raise self._failure(name, self._cause(error), not isinstance(error, LASTING_ERRORS)) from None

    def _http_blocks(self, name: str, start: int, end: int | None) -> Iterator[bytes]:
        import requests

        wanted = {"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {}
        headers = {"Accept-Encoding": "identity"} | wanted
        with requests.get(self._url(name), headers=headers, stream=True, timeout=self._silence) as answer:
            if answer.status_code == 416:  # there is nothing after `start`
                return
            if not answer.ok:
                raise self._refusal(name, answer)
            if end and answer.status_code != 206:
                raise self._failure(name, "the server gives no ranges, so the whole set must fit the cache", False)
            known = 0 if answer.status_code == 206 else start  # a server may ignore the range
            for block in answer.iter_content(HTTP_BLOCK_BYTES):
                if len(block) > known:
                    yield block[known:]
                known = max(0, known - len(block))

    def _refusal(self, name: str, answer: Any) -> UserError:
        from urllib3 import Retry
        from urllib3.exceptions import InvalidHeader

        cause = f"HTTP {answer.status_code} {answer.reason}"
        if answer.status_code == 403 and re.search("[?&]X-(Amz|Goog)-Signature=", self._location):
            cause += ". A presigned URL opens one file, and a set has many. Give it as s3:// or gs://, with credentials"
        failure = self._failure(name, cause, answer.status_code in BUSY_STATUSES)
        if isinstance(failure, _TransientFailure):
            with suppress(InvalidHeader):
                failure.retry_after = Retry().get_retry_after(answer) or 0
        return failure

    def _open(self, name: str) -> IO[bytes]:
        if not self._scheme:
            return (Path(self._location) / name).open("rb")
        return self._through_fsspec(name, lambda system, path: system.open(path, "rb"))

    def _through_fsspec(self, name: str, use: Callable[[Any, str], Any], signing: dict[str, Any] | None = None) -> Any:
        """`use(file system, path)`. The options `signing` apply unless the bucket is read as a public one."""
        import fsspec

        options = self._options
        try:
            return use(*fsspec.url_to_fs(self._url(name), **(options or signing or {})))
        except Exception as error:
            if self._scheme != "s3" or not refuses_credentials(error) or options:
                raise
        self._options = UNSIGNED
        try:
            return self._through_fsspec(name, use)
        except PermissionError:
            self._options = {}
            raise self._failure(name, "access is denied. Check your AWS credentials", transient=False) from None

    def _url(self, name: str) -> str:
        base, mark, query = self._location.partition("?")
        return f"{base.rstrip('/')}/{name}{mark}{query}"

    def _cause(self, error: BaseException) -> str:
        # A back end's own words may repeat the URL, or a signed one that it was redirected to.
        if self.shown == self._location and self._scheme not in ("http", "https"):
            return f"{type(error).__name__} {error}"
        while inner := error.__cause__ or error.__context__:
            error = inner
        return getattr(error, "strerror", None) or type(error).__name__

    def _failure(self, name: str, cause: str, transient: bool) -> UserError:
        return (_TransientFailure if transient else StoreFailure)(f"Cannot copy {name} from {self.shown}: {cause}.")


def _pause(state: RetryCallState) -> float:
    """A pause that doubles, or the one that the server asked for if that is longer."""
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0)
    doubled = wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS) + wait_random(0, FIRST_PAUSE_SECONDS)
    return max(doubled(state), min(asked, LONGEST_RETRY_AFTER_SECONDS))
