"""The secret key that is used to hash group ids, such as patient ids.

The key is never stored in a shard set, so someone who receives the set cannot recover the ids.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np

from longtail.common.errors import UserError
from longtail.common.files import atomic_writer, is_remote
from longtail.common.terminal import say

MARK_BITS = 16  # The lowest MARK_BITS bits of every hashed id identify the secret key that was used.
_KEY_BYTES = 32


def marks_of(hashes: np.ndarray) -> np.ndarray:
    """Return the low bits of each hashed id, which identify the secret key that it was hashed with."""
    return hashes % np.uint64(1 << MARK_BITS)


class GroupKey:
    def __init__(self, file: Path | None, out: Path) -> None:
        """Read the key from `file`, or from the user's default key file. A missing file is created with a new key."""
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self.file = file or config / "longtail" / "group.key"
        if not is_remote(out) and self.file.resolve().is_relative_to(out.resolve()):
            raise UserError(f"The group key {self.file} would be handed on with the set. Give another --group-key.")
        try:
            if not self.file.exists():
                self._make()
            self._secret = bytes.fromhex(self.file.read_text())
        except OSError as error:
            raise UserError(f"Cannot use {self.file} as the group key: {error.strerror}. Give --group-key.") from None
        except ValueError:
            self._secret = b""
        if len(self._secret) != _KEY_BYTES:
            raise UserError(f"{self.file} is not a group key, which has {2 * _KEY_BYTES} hexadecimal digits.")
        self.mark = self._digest(b"mark") % (1 << MARK_BITS)

    def hashed(self, number: int) -> int:
        return self._digest(number.to_bytes(8)) >> MARK_BITS << MARK_BITS | self.mark

    def _digest(self, data: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(data, key=self._secret, digest_size=8).digest())

    def _make(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(UserError):  # Another job may have just created the file.
            with atomic_writer(self.file, new=True) as opened:
                os.fchmod(opened.fileno(), 0o600)
                opened.write(f"{secrets.token_hex(_KEY_BYTES)}\n".encode())
            say(f"Made the group key {self.file}. Keep it, apart from your sets: growing one that has groups needs it.")
