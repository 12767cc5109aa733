import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms

from longtail.common.errors import UserError
from longtail.trainer.config.settings.base import validated
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data.crops import BatchCropper, random_boxes, regions
from longtail.trainer.data.views import centre_view, describe_preprocessing, draw_box, evaluation_view
from tests.helpers import ROOT

NOISE = np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8)
FITS = ("crop", "pad", "squash")
SIDES = st.tuples(st.integers(1, 3000), st.integers(1, 3000))


def difference(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs)).max()


def drawn(pixels, box, size):
    square = np.empty((size, size, 3), np.uint8)
    draw_box(pixels, box, square, Preprocessing())
    return square


@given(st.lists(SIDES, min_size=1, max_size=20), st.sampled_from(FITS), st.integers(0, 99), st.booleans())
def test_a_box_shows_as_much_of_its_image_as_it_can(sizes, fit, seed, is_window):
    boxes = random_boxes(*np.array(sizes, np.uint16).T, 0.08, np.random.default_rng(seed), fit, is_window)
    for box, sides in zip(boxes.tolist(), sizes, strict=True):
        for source, target, length, side in zip(*regions(box, *sides, 32), box[2:], sides, strict=True):
            assert 0 < source.stop - source.start == (min(length, side) if fit == "pad" else length)
            assert 0 <= target.start < target.stop <= 32


@given(st.lists(SIDES, min_size=1, max_size=20), st.floats(0.001, 1), st.integers(0, 99))
def test_a_window_is_a_square_of_a_fixed_size_within_its_image(sizes, area, seed):
    boxes = random_boxes(*np.array(sizes, np.uint16).T, area, np.random.default_rng(seed), is_window=True)
    for (top, left, height, width), (rows, columns) in zip(boxes.tolist(), sizes, strict=True):
        assert height == width == pytest.approx(max(1, area**0.5 * min(rows, columns)), abs=0.51)
        assert 0 <= top <= rows - height
        assert 0 <= left <= columns - width


@pytest.mark.parametrize(("fit", "scale"), [("crop", 1), ("squash", 0.75)])
def test_boxes_are_distributed_like_torchvisions(fit, scale):
    torch.manual_seed(0)
    image = torch.empty(3, round(375 / scale), 500)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    ours = random_boxes(np.full(3000, 375), np.full(3000, 500), 0.08, np.random.default_rng(0), fit)
    ours, theirs = (np.percentile(boxes, [10, 50, 90], axis=0) for boxes in (ours, theirs * [scale, 1, scale, 1]))
    assert np.abs(ours - theirs).max() < 14


@pytest.mark.parametrize("size", [32, 224])
def test_views_match_pillows_antialiased_ones(size):
    image = Image.fromarray(NOISE)
    expected = image.crop((20, 10, 200, 140)).resize((size, size), Image.Resampling.BILINEAR)
    assert difference(drawn(NOISE, [10, 20, 130, 180], size), expected) <= 1
    usual = transforms.CenterCrop(size)(transforms.Resize(int(size / 0.875))(image))
    assert difference(centre_view(NOISE, size, Preprocessing()), usual) <= 1


def test_a_box_past_the_edges_is_filled_with_the_mean_colour():
    padded = ImageOps.expand(Image.fromarray(NOISE), 50, (124, 116, 104))
    assert difference(drawn(NOISE, [-20, 5, 200, 200], 200), padded.crop((55, 30, 255, 230))) == 0


@pytest.mark.parametrize("pixels", [NOISE, NOISE.transpose(1, 0, 2)], ids=["wide", "tall"])
@pytest.mark.parametrize("resizer", ["pillow", "torch"])
def test_five_crops_are_torchvisions(pixels, resizer):
    *corners, centre = transforms.FiveCrop(56)(transforms.Resize(64)(Image.fromarray(pixels)))
    assert (
        difference(
            evaluation_view(pixels, 56, Preprocessing(five_crops=True, resizer=resizer)), np.stack([centre, *corners])
        )
        <= 1
    )


def test_a_thin_strip_is_not_enlarged_whole(monkeypatch):
    monkeypatch.setattr("torch.nn.functional.interpolate", None)  # it would take 12 GB
    assert (centre_view(np.full((1, 60_000, 3), 7, np.uint8), 224, Preprocessing(resizer="torch")) == 7).all()


def test_five_crops_of_a_whole_image_are_refused():
    with pytest.raises(UserError, match="five_crops needs fit=crop"):
        validated(Preprocessing, {"fit": "pad", "five_crops": True}, "preprocessing")


@pytest.mark.parametrize(("fit", "mode"), [("pad", "border"), ("squash", "squash")])
def test_whole_images_are_fitted_as_timm_fits_them(fit, mode):
    from timm.data import create_transform

    theirs = create_transform(64, crop_mode=mode, crop_pct=1, interpolation="bicubic", use_prefetcher=True)
    ours = centre_view(NOISE, 64, Preprocessing(fit=fit, interpolation="bicubic"))
    assert difference(ours.transpose(2, 0, 1), theirs(Image.fromarray(NOISE))) == 0


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("shape", [(150, 211), (150, 37), (1, 200), (9, 9)])
@pytest.mark.parametrize("resizer", ["pillow", "torch"])
def test_the_manuals_pillow_code_follows_the_description(fit, shape, resizer):
    page = (ROOT / "docs" / "images.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0], snippet := {})
    pixels, preprocessing = (
        NOISE[: shape[0], : shape[1]] // 2 + 64,
        Preprocessing(fit=fit, interpolation="bicubic", resizer=resizer),
    )
    description = json.loads(json.dumps(describe_preprocessing(32, preprocessing)))
    assert (
        difference(centre_view(pixels, 32, preprocessing), snippet["fitted"](Image.fromarray(pixels), description)) <= 2
    )


@given(st.integers(1, 64), st.integers(0, 64), st.integers(0, 99))
def test_a_batch_is_cropped_to_the_bytes_of_single_images(side, size, seed):
    size, image = max(size, (side + 1) // 2), NOISE[:side, :side]
    boxes = random_boxes(np.full(8, side), np.full(8, side), 0.08, np.random.default_rng(seed))
    batch = BatchCropper(side, size, torch.device("cpu"))(torch.from_numpy(np.stack([image] * 8)), boxes)
    assert difference(np.stack([drawn(image, box, size) for box in boxes.tolist()]), batch) == 0
