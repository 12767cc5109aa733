"""The check that a stored file was not written by a later release."""

from longtail.common.errors import UserError


def check_version(found: object, newest: int, where: object, kind: str) -> int:
    """Return the format version `found` in the file `where`, or raise if this release cannot read it."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(f"{where} has {kind} format {found}; this longtail reads up to {newest}. Upgrade it.")
    return found
