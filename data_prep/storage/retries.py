"""The retry policy for requests to remote storage, and the errors that are raised when it gives up."""

import errno
import random
import time

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.data_prep.storage.http_client import HttpError, RangesNotSupported

ATTEMPTS = 9  # The pauses between nine attempts add up to three minutes.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0
LONGEST_RETRY_AFTER_SECONDS = 300
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PERMANENT_ERRORS = (
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    NotImplementedError,
    ValueError,
    RangesNotSupported,
)
_EXPIRED_CREDENTIALS_CODES = ("ExpiredToken", "RequestExpired", "TokenRefreshRequired")

_quiet_until = 0.0  # Retry messages are suppressed until this time, so that many failures at once print only one.


class StorageError(UserError):
    """A request to a store failed, and repeating it will not help."""


class NotFound(StorageError):
    """The store answered that the file does not exist."""


class Unavailable(StorageError):
    """The store is busy or cannot be reached, so the request may succeed later."""


class NoCredentials(StorageError):
    """The S3 credentials are missing or expired. The request may succeed once they are loaded again."""


def error_kind(error: Exception) -> type[StorageError]:
    """Classify an exception from any of the clients."""
    if isinstance(error, HttpError):
        if error.status in BUSY_STATUSES:
            return Unavailable
        return NotFound if error.status in (404, 410) else StorageError
    if isinstance(error, FileNotFoundError):
        return NotFound
    if type(error).__name__ == "NoCredentialsError" or s3_error_code(error) in _EXPIRED_CREDENTIALS_CODES:
        return NoCredentials
    return StorageError if isinstance(error, _PERMANENT_ERRORS) else Unavailable


def s3_error_code(error: Exception) -> str | None:
    """Return S3's error code, such as "ExpiredToken", from an `OSError` that s3fs raised. Otherwise return None."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def pause_or_raise(error: Exception, message: str, failures: int, attempts: int) -> float:
    """Return the seconds to wait before the next attempt, or raise a `StorageError` with `message`.

    `failures` counts the attempts in a row that have failed, including this one.
    """
    global _quiet_until
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        raise error  # The local disk is at fault, not the store.
    kind = error_kind(error)
    if kind not in (Unavailable, NoCredentials) or failures >= attempts:
        raise kind(message) from None  # The client's exception may contain a URL's secrets.
    if failures <= 1 and kind is Unavailable and not isinstance(error, HttpError):
        return 0  # Single dropped connections are routine, so the first retry is immediate and silent.
    pause = min(FIRST_PAUSE_SECONDS * 2 ** max(failures - 1, 0), LONGEST_PAUSE_SECONDS)
    # `SystemRandom` does not disturb the seeded global generator.
    pause += random.SystemRandom().uniform(0, FIRST_PAUSE_SECONDS)
    if isinstance(error, HttpError):
        pause = max(pause, min(error.retry_after_seconds, LONGEST_RETRY_AFTER_SECONDS))
    if time.monotonic() >= _quiet_until:
        _quiet_until = time.monotonic() + pause / 2
        say(f"{message} Trying again in {pause:.0f} s.")
    return pause
