"""`--part I/N`: one of N equal shares of a command's work."""

import re
from dataclasses import dataclass

from longtail.common.errors import UserError


@dataclass(frozen=True)
class WorkShard:
    number: int  # from 0
    count: int

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def takes(self, piece: int) -> bool:
        """Whether the piece of work with this number is this share's, when pieces are dealt out in turn."""
        return piece % self.count == self.number

    def of(self, total: int) -> range:
        """This share's stretch of `total` pieces. The stretches of all shares follow one another."""
        return range(total * self.number // self.count, total * (self.number + 1) // self.count)


def parse_work_shard(written: object) -> WorkShard | None:
    """The value of `--part`. None stays None: the plain command, which joins the shares."""
    if written is None:
        return None
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", str(written))
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part {written} is not I/N with I counting from 0. Of four parts, give 0/4 to 3/4.")
    return WorkShard(int(match[1]), int(match[2]))
