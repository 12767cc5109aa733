"""Dividing a command's work into N equal pieces, called work shards. `--part I/N` selects one of them."""

import re
from dataclasses import dataclass

from longtail.common.errors import UserError


@dataclass(frozen=True)
class WorkShard:
    """Piece `number` of a command's work, out of `count` equal pieces. `number` counts from 0."""

    number: int
    count: int

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def takes(self, piece: int) -> bool:
        """Return whether this shard does item number `piece`, when the items are assigned round-robin."""
        return piece % self.count == self.number

    def of(self, total: int) -> range:
        """Return this shard's contiguous range of indices, out of `total` items."""
        return range(total * self.number // self.count, total * (self.number + 1) // self.count)


def parse_work_shard(written: object) -> WorkShard | None:
    """Parse the `I/N` of the `--part` option. Return None if the option was not given."""
    if written is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", str(written))
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part {written} is not I/N with I counting from 0. Of four parts, give 0/4 to 3/4.")
    return WorkShard(int(match[1]), int(match[2]))
