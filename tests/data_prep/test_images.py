import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longtail.data_prep.images import BadImage, decode, regularise
from tests.samples import encoded, picture

UPRIGHT = picture(0, 0, (48, 32))
GREY = UPRIGHT.convert("L")
STORED_TURNED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def difference(data, expected, short_side=0):
    return np.abs(decode(regularise(data, short_side).data).astype(int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("orientation", STORED_TURNED)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied(orientation, file_format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(UPRIGHT.transpose(STORED_TURNED[orientation]), file_format, exif=exif)
    assert difference(data, UPRIGHT) < 6
    assert difference(data, UPRIGHT.resize((24, 16)), short_side=16) < 9


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encoded(UPRIGHT.convert("CMYK"), quality=95), UPRIGHT),
        (encoded(GREY, quality=95), GREY),
        (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY),
        (encoded(UPRIGHT.quantize(), "GIF"), UPRIGHT),
        (encoded(Image.new("RGBA", (8, 8), (255, 0, 0, 0)), "PNG"), Image.new("RGB", (8, 8), "white")),
        (encoded(Image.new("RGB", (8, 8)), "PNG", transparency=(0, 0, 0)), Image.new("RGB", (8, 8), "white")),
    ],
    ids=["cmyk", "grey", "16-bit", "palette", "alpha", "transparent colour"],
)
def test_odd_kinds_look_as_a_person_sees_them(data, expected):
    assert difference(data, expected) < 3


def test_an_ordinary_jpeg_keeps_its_bytes_unless_it_is_too_large():
    data = encoded(UPRIGHT)
    assert regularise(data, 32).data == data
    assert decode(regularise(data, 20).data).shape == (20, 30, 3)


def test_a_huge_image_is_refused_from_its_header():
    data = bytearray(encoded(UPRIGHT, "PNG"))
    data[16:24] = struct.pack(">II", 17_000, 17_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadImage, match="over the limit"):
        regularise(bytes(data), 512)


@given(st.integers(1, 90), st.sampled_from([0, 1, 2]), st.booleans())
def test_stopping_the_decoder_early_changes_no_needed_pixel(rows, subsampling, progressive):
    noise = Image.fromarray(np.random.default_rng(rows).integers(0, 256, (90, 50, 3), np.uint8))
    data = encoded(noise, subsampling=subsampling, progressive=progressive)
    assert np.array_equal(decode(data, rows)[:rows], decode(data)[:rows])


def test_real_odd_images(real_data):
    folder = real_data("odd_images.tar.gz")
    listed = [line.split(",")[0] for line in (folder / "manifest.csv").read_text().splitlines()[1:]]
    for damaged in ("derived/truncated.jpg", "pillow/hopper_bad_exif.jpg"):  # the second decodes to a garbled picture
        listed.remove(damaged)
        with pytest.raises(BadImage):
            regularise((folder / damaged).read_bytes(), 512)
    pixels = {name: decode(regularise((folder / name).read_bytes(), 512).data).astype(int) for name in listed}
    upright, flower = pixels["exif_orientation/Portrait_1.jpg"], pixels["derived/progressive.jpg"]
    assert all(np.abs(pixels[f"exif_orientation/Portrait_{n}.jpg"] - upright).mean() < 5 for n in range(9))
    assert np.abs(pixels["derived/cmyk.JPEG"] - flower).mean() < 8  # the two files were compressed differently
    assert abs(pixels["derived/gray16.png"].mean() - (flower @ [0.299, 0.587, 0.114]).mean()) < 5
