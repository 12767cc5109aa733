"""What a photo's file says beside its pixels: taking that out, and reading when it was taken."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

import xxhash
from PIL import ExifTags, Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # not those that may stand inside a scan's data
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_END, _SCAN, _JFIF, _ADOBE = 0xD9, 0xDA, 0xE0, 0xEE
_PNG_PIXEL_CHUNKS = (b"IHDR", b"IDAT")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Shot(NamedTuple):
    camera: int  # a hash of its make, model and serial number
    second: int


def bare_jpeg(data: bytes) -> bytes:
    """The same compressed pixels, without EXIF, XMP, profiles, comments, thumbnails or anything after the end.

    The harmless slips of some cameras go too. libjpeg reports only its first objection, so they would hide damage.
    """
    kept, at, sequential = [JPEG_START], 2, False
    found = _MARKER.search(data, at)
    while found and (marker := data[found.start() + 1]) != _END:
        at = found.end() + max(2, int.from_bytes(data[found.end() : found.end() + 2]))
        segment = data[found.start() : at]
        found = _MARKER.search(data, at)
        sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _SCAN:
            kept += [segment[:-3] + b"\0\x3f\0" if sequential else segment, data[at : found.start() if found else None]]
        elif marker < _JFIF:
            kept.append(segment)
        # These two say which colour space the pixels are in.
        elif marker == _JFIF and segment[4:9] == b"JFIF\0" and len(segment) >= 18:
            kept.append(b"\xff\xe0\0\x10JFIF\0\1" + segment[10:16] + b"\0\0")
        elif marker == _ADOBE and segment[4:9] == b"Adobe" and len(segment) >= 16:
            kept.append(b"\xff\xee\0\x0e" + segment[4:16])
    return b"".join([*kept, JPEG_END])


def bare_png(data: bytes) -> bytes:
    """An opaque RGB PNG with nothing but its size and compressed pixels."""
    kept, at = [data[:8]], 8
    while at < len(data) and (kind := data[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, _PNG_END])


def shot_of(image: Image.Image) -> Shot | None:
    """None unless the EXIF data gives the time of the exposure."""
    try:
        exif = image.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        written = details.get(ExifTags.Base.DateTimeOriginal) or exif.get(ExifTags.Base.DateTimeOriginal)
        # A plain DateTime is when the file was last saved: the time of the exposure only if no editor saved it.
        if not written and ExifTags.Base.Model in exif and ExifTags.Base.Software not in exif:
            written = exif.get(ExifTags.Base.DateTime)
        if not written:
            return None
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", written)[:6])
        taken = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except MemoryError:
        raise
    except Exception:  # damaged EXIF data raises many kinds of error, and does the picture no harm
        return None
    camera = exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model), details.get(ExifTags.Base.BodySerialNumber)
    return Shot(xxhash.xxh3_64_intdigest(ascii(camera).encode()), int(taken.timestamp()))
