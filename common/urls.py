"""Recognising URLs, and keeping their passwords and tokens out of messages."""

import os
import re

# A batch job's arguments hold URLs without their secrets. This variable holds the full URLs, one on each line.
SECRET_URL_VARIABLE = "LONGTAIL_SECRET_URL"
AZURE_SCHEMES = ("abfs", "abfss", "az", "wasb", "wasbs")

# `Path` turns the two slashes of a URL into one, so one is enough here.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,20}://?"
# A password may contain any character, even "/" or "@". If only digits follow the colon, they are a port.
_CREDENTIALS = r"(?:[^/?\s:@\[]*:(?!\d+(?:[/?\s]|$))[^@\s]*@)?(?:[^/?\s]*@)?"
# A path ends at a space, unless a query follows further on.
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
    """Return the full URL that a batch job's argument stands for. Any other location is returned unchanged."""
    full_urls = os.environ.get(SECRET_URL_VARIABLE, "").splitlines()
    return next((url for url in full_urls if without_secrets(url) == location), location)
