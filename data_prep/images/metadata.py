"""Stripping metadata from JPEG and PNG files, detecting zeroed disk sectors in JPEGs, and reading EXIF times."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import xxhash
from PIL import ExifTags, Image

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # This skips the markers that may occur inside a scan's data.
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_HUFFMAN_TABLES, _END, _SCAN, _JFIF, _ADOBE = 0xC4, 0xD9, 0xDA, 0xE0, 0xEE
WIPED_SECTOR = bytes(512)
_PNG_PIXEL_CHUNKS = (b"IHDR", b"IDAT")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class Shot(NamedTuple):
    camera: int  # This is a hash of the camera's make, model and serial number.
    second: int


def bare_jpeg(data: bytes) -> bytes:
    """Return the JPEG without EXIF, XMP, profiles, comments, thumbnails or trailing data. It is not recompressed.

    Harmless header errors that some cameras write are repaired too. libjpeg reports only the first warning in a file,
    so such an error would hide a later warning about real damage.
    """
    kept, sequential = [JPEG_START], False
    for marker, segment, coded in _segments(data):
        sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _SCAN:
            kept += [segment[:-3] + b"\0\x3f\0" if sequential else segment, coded]
        elif marker < _JFIF:
            kept.append(segment)
        # The JFIF and Adobe segments are kept, because they give the colour space.
        elif marker == _JFIF and segment[4:9] == b"JFIF\0" and len(segment) >= 18:
            kept.append(b"\xff\xe0\0\x10JFIF\0\1" + segment[10:16] + b"\0\0")
        elif marker == _ADOBE and segment[4:9] == b"Adobe" and len(segment) >= 16:
            kept.append(b"\xff\xee\0\x0e" + segment[4:16])
    return b"".join([*kept, JPEG_END])


def has_wiped_sector(jpeg: bytes) -> bool:
    """Return whether a JPEG is corrupted by a zeroed disk sector. `jpeg` must come from `bare_jpeg`.

    A long run of zero bytes is not always damage. It decodes as the first symbol of each Huffman table, over and over.
    If those symbols mean "no change", the zeros may encode a flat area of the photo. Any other symbol would give every
    coefficient of many blocks the same value, which no real photo does.
    """
    if WIPED_SECTOR not in jpeg:
        return False
    first_symbols = {}  # The key is the table's class (0x00 for DC, 0x10 for AC) plus its number.
    for marker, segment, coded in _segments(jpeg):
        at = 4
        while marker == _HUFFMAN_TABLES and at + 17 < len(segment):
            first_symbols[segment[at]] = segment[at + 17]
            at += 17 + sum(segment[at + 1 : at + 17])
        if marker == _SCAN and WIPED_SECTOR in coded.rstrip(b"\0"):  # Zeros at the end may be padding.
            selectors, (first, last, approximation) = segment[6:-3:2], segment[-3:]
            # A progressive JPEG's refinement scan stores raw DC bits, which may all be zero in a valid file.
            is_refinement = approximation >> 4
            tables = [selector >> 4 for selector in selectors if first == 0 and not is_refinement]
            tables += [0x10 | selector & 15 for selector in selectors if last > first]
            if any(first_symbols.get(table, 0) & 15 for table in tables):
                return True
    return False


def _segments(jpeg: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield (marker, segment bytes, following bytes) for each segment of a JPEG.

    The following bytes reach up to the next marker. After a scan header, they are the compressed image data.
    """
    found = _MARKER.search(jpeg, 2)
    while found and (marker := jpeg[found.start() + 1]) != _END:
        start, end = found.start(), found.end() + max(2, int.from_bytes(jpeg[found.end() : found.end() + 2]))
        found = _MARKER.search(jpeg, end)
        yield marker, jpeg[start:end], jpeg[end : found.start() if found else None]


def bare_png(data: bytes) -> bytes:
    """Strip every chunk except the header and the pixel data from a PNG. The PNG must be opaque RGB."""
    kept, at = [data[:8]], 8
    while at < len(data) and (kind := data[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, _PNG_END])


def shot_of(image: Image.Image) -> Shot | None:
    """Return the camera and the time of the exposure, or None if the EXIF data does not give the time."""
    try:
        exif = image.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        written = details.get(ExifTags.Base.DateTimeOriginal) or exif.get(ExifTags.Base.DateTimeOriginal)
        # DateTime is when the file was last saved, which is the time of the exposure only if no editor has saved it.
        if not written and ExifTags.Base.Model in exif and ExifTags.Base.Software not in exif:
            written = exif.get(ExifTags.Base.DateTime)
        if not written:
            return None
        year, month, day, hour, minute, second = map(int, re.findall(r"\d+", written)[:6])
        taken = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except MemoryError:
        raise
    except Exception:  # Damaged EXIF data raises many kinds of error, but the picture is still usable.
        return None
    camera = exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model), details.get(ExifTags.Base.BodySerialNumber)
    return Shot(xxhash.xxh3_64_intdigest(ascii(camera).encode()), int(taken.timestamp()))
