"""The exception for errors that a user can fix, and helpers that build its messages."""

import difflib
import importlib.util
from collections.abc import Iterable

from longtail.common.urls import without_secrets


class UserError(Exception):
    """An error that is shown as one message, without a traceback. It names the cause and what to do about it."""

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))


def require_extra(module: str, extra: str, also: str = "") -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"This needs the '{extra}' extra: run pip install '.[{extra}]' in longtail's folder. {also}")


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or lists all choices if none is close."""
    choices = sorted(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else ""
