"""Choosing a job's image conversion settings, and reporting multi-page and 16-bit images to the user."""

from collections.abc import Sequence

import numpy as np

from longtail.common.errors import UserError
from longtail.common.terminal import say
from longtail.common.text import counted
from longtail.data_prep.dataset.manifest import Decoding, Manifest
from longtail.data_prep.images.bit_depth import PER_FILE, WHITE_LEVELS
from longtail.data_prep.images.boxes import MARGIN
from longtail.data_prep.sharding.chunks import Conversion, Written

NEARLY_BLACK = 1 / 16  # An image is reported as dark if its brightest value is below this share of the white level.


def conversion_for(
    sets: Sequence[Manifest],
    short_side: int,
    first_page: bool,
    white_level: int | None,
    decoding: Decoding | None,
    has_boxes: bool,
) -> Conversion:
    """Return conversion settings that match the existing `sets`.

    A photo that is added a second time then gets the same pixels, and is recognised as a duplicate.
    """
    levels = [level for level in (white_level, *(manifest.white_level for manifest in sets)) if level is not None]
    if len(known := sorted(set(levels) - {PER_FILE})) > 1:
        raise UserError(
            f"These sets scaled their 16-bit images differently: white is {known[0]:,} in one and {known[1]:,} in "
            "another. Shard their original files together."
        )
    decodings = [decoding] if decoding else [manifest.decoding for manifest in sets]
    shared = Decoding(
        colour_profiles=all(one.colour_profiles for one in decodings),
        first_page=first_page or any(one.first_page for one in decodings),
        resizer="pillow" if any(one.resizer == "pillow" for one in decodings) else "torch",
        box_margin=next(
            (one.box_margin for one in decodings if one.box_margin is not None), MARGIN if has_boxes else None
        ),
    )
    return Conversion(short_side, max(levels, default=None), shared)


def report_conversions(written: Written) -> None:
    """Say how many files had several pages or frames, and how images of more than 8 bits were scaled."""
    if shortened := sum(int(tar.facts["has_more"].sum()) for tar in written.tars):
        say(f"Files with several pages or frames, of which only the first is kept: {shortened:,}.")
    peaks, white_level = np.concatenate([tar.facts["peak"] for tar in written.tars]), written.white_level
    peaks, white = peaks[peaks >= 0], white_level or WHITE_LEVELS[-1]
    if len(peaks) and white_level:
        say(f"In {counted(len(peaks), 'image')} of more than 8 bits, {white:,} becomes white.")
    if dark := (peaks <= NEARLY_BLACK * white).sum():
        way_out = "" if white_level else " This set has no white level: shard its original files anew."
        say(f"{dark:,} of the 16-bit images use a small part of their range and become nearly black.{way_out}")
