"""Compares the names that users give, and formats them for messages."""

import re
import unicodedata
from collections.abc import Iterable

from longtail.common.urls import without_secrets

LONGEST_NAME = 100
_INVISIBLE = re.compile("[\0\u200b\u2060\ufeff]")


def clean_name(written: str) -> str:
    """Normalise the accents and spaces in a name, so that names that look the same compare equal.

    macOS and spreadsheets often write them with different Unicode characters.
    """
    readable = _INVISIBLE.sub("", written.encode(errors="backslashreplace").decode())
    return " ".join(unicodedata.normalize("NFC", readable).split())


def fold_name(name: str) -> str:
    """Return a key for comparing names that ignores letter case and Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()


def is_formula(cell: str) -> bool:
    """Whether a spreadsheet would evaluate the cell as a formula."""
    return cell.startswith(tuple("=+-@\t\r"))


def without_apostrophe(cell: str) -> str:
    """Remove the leading apostrophe that stops a spreadsheet from evaluating a cell as a formula."""
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell


def clipped(text: str, length: int = LONGEST_NAME) -> str:
    """Shorten text to one line of about `length` characters, with any password in a URL removed."""
    # Secrets are removed first, because a shortened URL is no longer recognised.
    text = without_secrets(text).replace("\n", " ")
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"


def quoted(text: object) -> str:
    return f"'{clipped(str(text), 60)}'"


def some(names: Iterable[str], most: int = 6) -> str:
    """Join names as `a, b and c`. If there are more than `most`, the rest are only counted."""
    every = list(names)
    shown = [clipped(name) for name in every[:most]]
    if len(every) > most:
        shown.append(f"{len(every) - most:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def duration(seconds: float) -> str:
    """Return `40 s`, `12 min` or `3.5 hours`."""
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} min"


def counted(count: int, noun: str) -> str:
    """Format a count with the singular or plural of `noun`, such as `1 image`, `2 images` or `3 classes`."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"
