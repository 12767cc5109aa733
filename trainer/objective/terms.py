"""The named terms that a loss logs, added up on the device."""

import math
import re

import torch
from torch import Tensor

from longtail.common.errors import UserError

Totals = dict[str, list[float]]  # maps a term's name to the sum of its values and the number of images


class LoggedTerms:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}  # updated in place, so that a replayed CUDA graph still adds to these tensors

    @torch.no_grad()
    def add(self, name: str, values: Tensor, shares: Tensor) -> None:
        """Add one value per image to the term `name`. `shares` weights the images, and is below 1 under mixing."""
        if name not in self.sums:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,50}", name):
                raise UserError(f"batch.log takes a name of up to 50 letters, digits, _ and -, not {name!r}.")
            self.sums[name] = torch.zeros(2, dtype=torch.float64, device=shares.device)
        if not isinstance(values, Tensor) or values.shape not in ((), shares.shape):
            raise UserError(f"batch.log({name!r}, ...) takes a tensor with one value for each image, or with one.")
        self.sums[name] += torch.stack([shares.double() * values, shares.double()]).sum(1)

    def take(self) -> Totals:
        """Return the totals and reset them. This synchronises with the device."""
        totals = {name: sums.tolist() for name, sums in self.sums.items()}
        for sums in self.sums.values():
            sums.zero_()
        return totals


def added(*several: Totals) -> Totals:
    summed: Totals = {}
    for totals in several:
        for name, (total, images) in totals.items():
            before = summed.get(name, [0.0, 0.0])
            summed[name] = [before[0] + total, before[1] + images]
    return summed


def means(totals: Totals) -> dict[str, float | None]:
    """Return each logged term's mean for the epoch. NaN and infinity become None, since JSON cannot hold them."""
    found = {name: total / images for name, (total, images) in totals.items() if images}
    return {f"loss_{name}": mean if math.isfinite(mean) else None for name, mean in found.items()}
