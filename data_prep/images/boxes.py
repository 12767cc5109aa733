"""A detector's or an annotator's box, and the part of the frame that is cropped for it."""

import math
import re
from typing import NamedTuple

import xxhash

MARGIN = 0.1  # On each side of a box, a crop adds this share of the box's width or height.
_SAME_SHAPE = 0.02  # Two frames have the same shape if their aspect ratios differ by less than this share.
# For each EXIF orientation that swaps the axes, this says whether it then mirrors x and y.
_MIRRORED_AFTER_SWAP = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
_CROP_ENDING = re.compile(r"#[-+\d.e]+( [-+\d.e]+){3}$")


class MisplacedBox(Exception):
    """A box that does not belong to a frame of this size."""


class Box(NamedTuple):
    """A box as its file has it.

    Attributes:
        frame_width, frame_height: The frame's size in the same unit. They are 1 if the box is in fractions of the
            upright frame, and 0 if it is in the pixels of a frame whose size the file does not give.
    """

    left: float
    top: float
    width: float
    height: float
    frame_width: float
    frame_height: float

    def __str__(self) -> str:
        return " ".join(f"{value:.10g}" for value in self[:4])

    def crop_name(self, frame: str) -> str:
        return f"{frame}#{self}"

    def toggle_id(self, number: int) -> int:
        """Turn the id of a frame into the id of this crop of it, or the other way round."""
        return number ^ xxhash.xxh3_64_intdigest(str(self).encode())

    def region(self, size: tuple[int, int], orientation: int | None, margin: float) -> tuple[int, int, int, int]:
        """Return the left, top, right and bottom of the crop in an upright frame of this `size`.

        The margin may reach beyond the frame, so that the box is always in the middle of the crop.

        Raises:
            MisplacedBox: With the reason.
        """
        spans = [
            (start * side, end * side) for (start, end), side in zip(self._spans(size, orientation), size, strict=True)
        ]
        if any(start >= side or end <= 0 for (start, end), side in zip(spans, size, strict=True)):
            raise MisplacedBox(f"its box {self} lies outside its {size[0]} × {size[1]} pixels")
        (left, right), (top, bottom) = (
            _with_margin(max(start, 0), min(end, side), margin) for (start, end), side in zip(spans, size, strict=True)
        )
        return left, top, right, bottom

    def _spans(self, size: tuple[int, int], orientation: int | None) -> list[tuple[float, float]]:
        """Return where the box begins and ends along x and y, in fractions of the upright frame."""
        width, height = self.frame_width or size[0], self.frame_height or size[1]
        spans = [(self.left / width, (self.left + self.width) / width)]
        spans.append((self.top / height, (self.top + self.height) / height))
        if width == height == 1 or math.isclose(width / height, size[0] / size[1], rel_tol=_SAME_SHAPE):
            return spans
        # The stated size shows that the box was drawn on the pixels as they are stored, before they were turned.
        if orientation in _MIRRORED_AFTER_SWAP and math.isclose(height / width, size[0] / size[1], rel_tol=_SAME_SHAPE):
            turned = zip(spans[::-1], _MIRRORED_AFTER_SWAP[orientation], strict=True)
            return [(1 - end, 1 - start) if is_mirrored else (start, end) for (start, end), is_mirrored in turned]
        raise MisplacedBox(f"it has {size[0]} × {size[1]} pixels, but its boxes are for {width:g} × {height:g}")


def _with_margin(start: float, end: float, margin: float) -> tuple[int, int]:
    extra = round(margin * (end - start))
    return round(start) - extra, max(round(end), round(start) + 1) + extra


def frame_name(source: str) -> str:
    """Return the name of the frame that a crop was cut from. Any other image's name is returned unchanged."""
    return _CROP_ENDING.sub("", source)
