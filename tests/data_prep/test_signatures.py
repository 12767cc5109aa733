import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.images.perceptual_hash import copies, seen_among, signature_of
from tests.helpers import ROOT, contents
from tests.samples import encoded, picture


def scene(number, size=(192, 144)):
    """Detail at every scale, as in a photo."""
    random = np.random.default_rng(number)
    layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (3, 9, 27)]
    return Image.fromarray(np.mean(layers, axis=0).astype(np.uint8))


def specimen(number):
    """Always the same outline, in the same place on a plain background."""
    image, outline = Image.new("RGB", (320, 320), "white"), Image.new("L", (80, 60))
    ImageDraw.Draw(outline).ellipse((0, 0, 80, 60), 255)
    image.paste(scene(number, outline.size), (120, 130), outline)
    return image


def saved_again(image, scale=1, quality=60):
    smaller = image.resize((round(image.width * scale), round(image.height * scale)))
    return Image.open(io.BytesIO(encoded(smaller, quality=quality)))


def signatures(images):
    return np.stack([signature_of(np.asarray(image.convert("RGB"))) for image in images])


@pytest.mark.parametrize("make", [scene, specimen, lambda n: scene(n).point(lambda value: value // 4)])
def test_copies_are_recognised_and_other_images_are_not(make):
    images = [make(number) for number in range(24)]
    known = signatures(images[:12])
    for scale, quality in ((1, 60), (1 / 2, 75), (1 / 3, 90), (2, 90)):
        seen = seen_among(signatures(saved_again(image, scale, quality) for image in images), known)
        assert seen.tolist() == [True] * 12 + [False] * 12


def test_tiny_photos_are_recognised_after_jpeg_and_different_ones_are_not(real_data):
    files = sorted(real_data("cifar10_test.tar.gz").rglob("*.png"))[::10]
    images = [Image.open(file).convert("RGB") for file in files]
    known = signatures(images[::2])
    for quality, least in ((30, 0.95), (50, 0.98), (75, 0.995)):
        seen = seen_among(signatures(saved_again(image, 1, quality) for image in images), known)
        assert seen[::2].mean() >= least
        assert not seen[1::2].any()


def test_tiny_images_with_a_black_border_are_recognised_after_jpeg():
    """JPEG's ringing is clipped at black, so the whole copy is a little brighter."""
    images = [Image.new("L", (32, 32)) for _ in range(60)]
    for number, image in enumerate(images):
        image.paste(scene(number, (26, 26)).convert("L").point(lambda value: 255 * (value > 127)), (3, 3))
    seen = seen_among(signatures(saved_again(image, 1, 75) for image in images), signatures(images[:30]))
    assert seen.tolist() == [True] * 30 + [False] * 30


def test_small_flat_and_shifted_images_are_distinct():
    images = [picture(label, number) for label in range(3) for number in range(100)]
    images += [Image.new("RGB", (40, 30), (level, 90, 90)) for level in range(0, 256, 16)]
    images += [scene(0).crop((left, 0, left + 160, 144)) for left in (0, 8, 16)]
    assert not len(copies(signatures(images)))


def test_all_copies_of_an_image_are_linked():
    images = [scene(0), scene(1), saved_again(scene(0), 1 / 2), scene(0), scene(2)]
    assert set(copies(signatures(images)).ravel()) == {0, 2, 3}


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 2), (49, 97)])
def test_any_shape_has_a_signature(size):
    known = signatures([picture(0, 0, size)])
    assert known.shape == (1, 64)
    assert seen_among(known, known).all()
    assert not seen_among(known, known[:0]).any()


def test_a_set_of_version_1_gives_signatures_and_stays_unchanged():
    folder = ROOT / "tests" / "data" / "format-1" / "set"
    before, split = contents(folder), ShardSet(folder).split("train")
    assert np.array_equal(split.signatures(), [signature_of(split.pixels(row)) for row in range(len(split))])
    assert contents(folder) == before


def camera_frame(number, spot=0, camera=0):
    """The same scene with fresh sensor noise, and perhaps a small black spot."""
    random = np.random.default_rng([camera, number])
    pixels = np.asarray(scene(camera)) + random.normal(0, 2, (144, 192, 3))
    top, left = random.integers(10, 120, 2)
    pixels[top : top + spot, left : left + spot] = 0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def test_of_a_fixed_cameras_frames_only_the_very_same_are_seen():
    trained = [*map(camera_frame, range(12)), scene(1)]
    new_frames = [camera_frame(number, spot=number % 2 * 3) for number in range(100, 120)]
    query = [*new_frames, trained[3], saved_again(scene(1), 1 / 2)]
    contents = [np.array([hash(image.tobytes()) for image in images]).astype(np.uint64) for images in (query, trained)]
    assert seen_among(signatures(new_frames), signatures(trained[:1])).sum() > 10
    assert seen_among(signatures(query), signatures(trained), *contents).tolist() == [False] * 20 + [True, True]
    without_contents = seen_among(signatures(query), signatures(trained))
    assert without_contents[-2:].all()
    assert without_contents[1:20:2].sum() < 3


def test_frames_with_a_large_object_in_about_the_same_place_are_not_one_image():
    def with_object(number):
        frame = camera_frame(number)
        frame.paste("black", (60, 60, 80, 80))
        return frame

    trained, query = signatures([with_object(50), *map(camera_frame, range(8))]), signatures([with_object(51)])
    assert seen_among(query, trained[:1]).all()
    assert not seen_among(query, trained[1:]).any()
    assert not seen_among(query, trained, np.uint64([99]), np.arange(1, 10, dtype=np.uint64)).any()


def test_a_photo_that_trained_in_several_sizes_and_twice_over_is_still_recognised():
    known = signatures([*[scene(0)] * 5, *(saved_again(scene(0), scale, 90) for scale in (0.5, 0.6, 0.7, 0.8))])
    assert seen_among(signatures([saved_again(scene(0))]), known).all()
