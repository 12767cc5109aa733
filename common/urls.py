"""Recognising URLs, and keeping their passwords and tokens out of messages."""

import os
import re

# Passwords and tokens are stripped from the URLs in a batch job's arguments. This environment variable passes the full
# URLs to the job, one on each line.
SECRET_URL_VARIABLE = "LONGTAIL_SECRET_URL"
AZURE_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")

# `Path` collapses `://` into `:/`, so the pattern accepts a single slash too.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,20}://?"
# A password may contain any character, even "/" or "@". But if only digits follow the colon, they are a port number and
# not a password.
_CREDENTIALS = r"(?:[^/?\s:@\[]*:(?!\d+(?:[/?\s]|$))[^@\s]*@)?(?:[^/?\s]*@)?"
# A URL's path ends at the first space, unless a query string such as `?key=` comes later on the line.
_PATH = r"(?:(?!:/)[^?\n])*(?=\?[\w%.-]+=)|[^?\s]*?(?=#\w+=)|[^?\s]*"
_QUERY = r"""(?:[?#]\S*[^\s.,:;'")])?"""  # This excludes punctuation that belongs to the surrounding sentence.
_URL = re.compile(rf"({_SCHEME})({_CREDENTIALS})({_PATH}){_QUERY}")


def is_url(location: str) -> bool:
    return "://" in location


def was_url(path: str) -> bool:
    """Return whether `path` is a URL, even if `Path` has collapsed its two slashes into one."""
    return is_url(path) or re.match(_SCHEME, path) is not None


def without_secrets(text: str) -> str:
    """Remove the user name, password and query from every URL in `text`, so that it may be shown or stored."""
    return _URL.sub(_public_part, text) if ":/" in text else text


def _public_part(url: re.Match[str]) -> str:
    scheme, login, path = url.groups()
    # In abfs://CONTAINER@ACCOUNT/..., the part before the "@" names a container and is not a secret.
    is_container = scheme.rstrip(":/").lower() in AZURE_SCHEMES and re.fullmatch(r"[$\w-]+@", login)
    return scheme + login + path if is_container else scheme + path


def with_secrets(location: str) -> str:
    """Restore the password or token that was stripped from a URL when it was passed to a batch job.

    Any other location is returned unchanged.
    """
    full_urls = os.environ.get(SECRET_URL_VARIABLE, "").splitlines()
    return next((url for url in full_urls if without_secrets(url) == location), location)
