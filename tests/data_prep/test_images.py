import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from longtail.data_prep.dataset.manifest import Decoding
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images import decode as images
from longtail.data_prep.images.decode import BadImage, decode, is_image_file, regularise
from tests.data_prep.test_signatures import scene
from tests.helpers import need_extra
from tests.samples import encoded, fill, picture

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


@given(st.integers(33, 400), st.integers(33, 400), st.sampled_from([1, 6]))
def test_both_resizers_shrink_a_jpeg_to_one_size_and_about_equally_well(width, height, orientation):
    upright, exif = scene(0, (width, height)), Image.Exif()
    exif[0x0112] = orientation
    data = encoded(upright.transpose(STORED_TURNED[6]) if orientation == 6 else upright, quality=95, exif=exif)
    fast, old = (decode(regularise(data, 32, None, Decoding(resizer=name)).data) for name in ("torch", "pillow"))
    assert sorted(fast.shape[:2]) == sorted(old.shape[:2]) == [32, round(32 * max(width, height) / min(width, height))]

    def error(pixels):
        return np.abs(pixels.astype(int) - upright.resize(pixels.shape[1::-1], Image.Resampling.LANCZOS)).mean()

    assert error(fast) < 1.05 * error(old)


def test_shrinking_does_not_alias():
    stripes = np.tile(np.array([0, 255], np.uint8), (61, 31))[:, :61]
    pixels = decode(regularise(encoded(Image.fromarray(stripes).convert("RGB"), quality=100), 32).data)
    assert np.abs(pixels[:, 2:-2].astype(int) - 128).max() < 8


def test_an_ordinary_jpeg_keeps_its_bytes_unless_it_is_too_large():
    data = encoded(UPRIGHT)
    assert regularise(data, 32).data == data
    assert decode(regularise(data, 20).data).shape == (20, 30, 3)


def with_secrets(file_format, image=UPRIGHT, **options):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x013B] = "SECRET owner"
    exif.get_ifd(0x8825)[0x1B] = b"SECRET place"
    text.add_text("Author", "SECRET")
    hidden = {"exif": exif, "xmp": b"SECRET", "comment": "SECRET", "icc_profile": b"SECRET", "pnginfo": text}
    return encoded(image, file_format, **hidden, **options) + b"SECRET after the end"


@pytest.mark.parametrize(
    ("file_format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("JPEG", {"keep_rgb": True}), ("PNG", {})],
)
def test_metadata_is_dropped_without_touching_the_pixels(file_format, options):
    data = with_secrets(file_format, **options)
    stored = regularise(data, 0).data
    assert stored == encoded(UPRIGHT, file_format, **options)
    assert np.array_equal(decode(stored), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("short_side", [0, 16])
def test_metadata_does_not_outlast_a_conversion(file_format, short_side):
    stored = regularise(with_secrets(file_format, GREY), short_side).data
    assert b"SECRET" not in stored
    assert not {"exif", "icc_profile", "xmp"} & Image.open(io.BytesIO(stored)).info.keys()


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))
DAMAGE = {
    "zeroed from the middle": lambda data, half: data[:half] + bytes(len(data) - half),
    "zeroed up to its end mark": lambda data, half: data[:half] + bytes(len(data) - half - 2) + data[-2:],
    "cut, with an end mark": lambda data, half: data[:half] + data[-2:],
    "a sector is zeroed": lambda data, half: data[:half] + bytes(512) + data[half + 512 :],
    "a piece is missing": lambda data, half: data[:half] + data[half + 900 :],
    "behind a harmless warning": lambda data, half: data[:half].replace(b"\xff\xdb", b"junk\xff\xdb", 1) + data[-2:],
}
SLIPS = {
    "junk between segments": lambda data: data[:20] + b"junk" + data[20:],
    "an unknown JFIF version": lambda data: data[:11] + b"\2" + data[12:],
    "wrong scan parameters": lambda data: data.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0"),
    "padding": lambda data: data[:-2] + bytes(500) + data[-2:],
    "a few spare bytes": lambda data: data[:-2] + b"twelve bytes" + data[-2:],
    "no end mark": lambda data: data[:-2],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize(("mode", "short_side"), [("RGB", 0), ("RGB", 16), ("L", 0), ("CMYK", 0)])
def test_a_corrupt_jpeg_is_bad(damage, mode, short_side):
    data = encoded(NOISE.convert(mode))
    with pytest.raises(BadImage, match="corrupt or ends early"):
        regularise(damage(data, len(data) // 2), short_side)


@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
def test_a_harmless_warning_is_harmless(slip):
    data = encoded(NOISE)
    assert slip(data) != data
    assert difference(slip(data), Image.open(io.BytesIO(data))) < 3


@pytest.mark.parametrize("options", [{}, {"quality": 95, "subsampling": 0}, {"optimize": True}, {"progressive": True}])
def test_no_zeroed_sector_spoils_a_picture_unnoticed(options):
    photo = Image.blend(scene(0, (320, 240)), NOISE.resize((320, 240)), 0.5)
    data = encoded(photo, **options)
    for at in range(1024, len(data) - 512, 512):
        with suppress(BadImage):
            assert difference(data[:at] + bytes(512) + data[at + 512 :], Image.open(io.BytesIO(data))) < 3


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_the_zeros_of_a_flat_background_are_no_damage(options):
    page = Image.new("RGB", (1024, 768), "white")
    page.paste(UPRIGHT, (900, 700))
    data = encoded(page, **options)
    assert bytes(512) in data
    assert difference(data, page) < 1


def wide_gamut_profile():
    """sRGB's curve with the primaries of Display P3, as the ICC's D50 coordinates."""
    profile = bytearray(SRGB)
    primaries = {b"rXYZ": (0.515, 0.241, -0.001), b"gXYZ": (0.292, 0.692, 0.042), b"bXYZ": (0.157, 0.067, 0.784)}
    for tag, xyz in primaries.items():
        at = int.from_bytes(profile[profile.index(tag) + 4 :][:4]) + 8
        profile[at : at + 12] = (np.array(xyz) * 65536).astype(">i4").tobytes()
    return bytes(profile)


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# A colour in Display P3 and in sRGB, by the matrices of CSS Color 4.
IN_P3, IN_SRGB = (Image.new("RGB", (48, 32), colour) for colour in ((200, 100, 50), (215, 93, 31)))


@pytest.mark.parametrize("short_side", [0, 16])
@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"), ("TIFF", "RGB")],
)
def test_a_colour_profile_is_applied_unless_the_set_ignored_them(file_format, mode, short_side):
    image = IN_P3.quantize() if mode == "P" else IN_P3.convert(mode)
    data = encoded(image, file_format, icc_profile=wide_gamut_profile(), quality=95)
    for decoding, expected in ((Decoding(), IN_SRGB), (Decoding(colour_profiles=False), IN_P3)):
        stored = regularise(data, short_side, None, decoding).data
        assert decode(stored)[4, 4].tolist() == pytest.approx(expected.getpixel((0, 0)), abs=3)
        assert "icc_profile" not in Image.open(io.BytesIO(stored)).info


def test_an_srgb_profile_costs_a_jpeg_no_second_compression():
    assert regularise(encoded(UPRIGHT, icc_profile=SRGB), 0).data == encoded(UPRIGHT)


def test_a_tiff_of_several_pages_is_bad_unless_the_first_is_asked_for(cli, tmp_path):
    source = fill(tmp_path / "in", {"a": 2, "b": 2})
    UPRIGHT.save(source / "a" / "stack.tif", save_all=True, append_images=[GREY])
    UPRIGHT.save(source / "a" / "pyramid.tif", save_all=True, append_images=[UPRIGHT.reduce(2), UPRIGHT.reduce(4)])
    UPRIGHT.save(source / "b" / "film.gif", save_all=True, append_images=[GREY])
    command = ["shard", source, "--out", tmp_path / "set", "--workers", 1]
    assert "1 of the images" in cli(*command, fails="stack.tif: has several pages").err
    assert "only the first is kept: 2" in cli(*command, "--first-page").err
    decoding = ShardSet(tmp_path / "set").manifest.decoding
    assert np.array_equal(
        decode(regularise((source / "a" / "stack.tif").read_bytes(), 0, None, decoding).data), UPRIGHT
    )


@pytest.mark.parametrize(
    ("where", "value", "level"),
    [
        (np.s_[3, 3], 65535, 4095),
        (np.s_[3, 3:5], 20_000, 4095),
        (np.s_[:, 9], 65535, 4095),
        (np.s_[3:6, 3:6], 65535, 4095),
        (np.s_[3:6, 3:6], 20_000, 65535),
        (np.s_[:9], 65535, 65535),
    ],
    ids=["stuck pixel", "hot pixels", "stuck column", "stuck cluster", "a small bright subject", "a bright sky"],
)
def test_hot_pixels_do_not_set_the_white_level(cli, tmp_path, where, value, level):
    for name in "ab":
        values = np.asarray(GREY, np.uint16) * 16
        values[where] = value if name == "a" else 0
        (tmp_path / "in" / name).mkdir(parents=True)
        Image.fromarray(values).save(tmp_path / "in" / name / "0.png")
    cli("shard", tmp_path / "in", "--out", tmp_path / "set", "--workers", 1)
    assert ShardSet(tmp_path / "set").manifest.white_level == level


def test_without_a_white_level_a_12_bit_file_is_not_black():
    assert difference(encoded(Image.fromarray(np.asarray(GREY, np.uint16) * 16), "PNG"), GREY) < 1


def png_of_16_bit_colour(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_12_bit_colour_keeps_its_contrast():
    data = png_of_16_bit_colour(np.asarray(UPRIGHT) / 255 * 4095)
    assert np.array_equal(decode(regularise(data, 0, white_level=4095).data), UPRIGHT)


def test_a_set_has_one_scale_for_its_deep_images(cli, tmp_path):
    def write(folder, *peaks):
        (tmp_path / folder).mkdir(parents=True)
        for peak in peaks:
            values = np.linspace(0, peak, 64).reshape(8, 8).astype(np.uint16)
            Image.fromarray(values).save(tmp_path / folder / f"{peak:05d}.tif")

    def brightest(split):
        images = ShardSet(tmp_path / "set").split(split)
        return [images.pixels(row).max() for row in range(len(images))]

    write("train/a", 120, 1000)
    write("train/b", 2000, 4095)
    assert "1 of the 16-bit images" in cli("shard", tmp_path / "train", "--out", tmp_path / "set", "--holdout", 0).err
    assert ShardSet(tmp_path / "set").manifest.white_level == 4095
    assert brightest("train") == [7, 62, 125, 255]
    write("test/a", 1000, 60_000)
    command = ["shard", tmp_path / "test", "--out", tmp_path / "set", "--split", "test"]
    cli(*command, fails="60000.tif: has values up to 60,000, but white is 4,095")
    cli(*command, "--skip-bad")
    assert brightest("test") == [62]


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_upright_or_names_its_extra(orientation, monkeypatch, tmp_path):
    need_extra("pillow_heif")
    import pillow_heif

    exif, path = Image.Exif(), tmp_path / "no-suffix"
    exif[0x0112], exif[0x013B] = orientation, "SECRET"
    turned = UPRIGHT.transpose(STORED_TURNED[6]) if orientation == 6 else UPRIGHT
    pillow_heif.from_bytes("RGB", turned.size, turned.tobytes()).save(path, exif=exif.tobytes(), quality=90)
    assert is_image_file(path)
    assert difference(path.read_bytes(), UPRIGHT) < 4
    assert b"SECRET" not in regularise(path.read_bytes(), 0).data
    monkeypatch.setattr(images, "reads_heic", lambda: False)
    with pytest.raises(BadImage, match="'heic' extra"):
        regularise(path.read_bytes(), 0)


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
