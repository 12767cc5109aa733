import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longtail.data_prep.dataset.manifest import JPEG, PNG
from longtail.trainer.data.generated import GeneratedImages
from longtail.trainer.distributed.stopping import StopRequests
from longtail.trainer.posthoc import cam
from longtail.trainer.posthoc.cam_maps import activation_maps, composite, foreground, inverse_move
from tests.helpers import train
from tests.samples import COUNTS, picture
from tests.trainer.model.test_models import network

# A black box (a zero is no hole) on a background whose every pixel is different.
MASK = np.zeros((24, 32), bool)
MASK[6:12, 4:10] = True
IMAGE = np.stack([*np.mgrid[1:25, 1:33], np.full(MASK.shape, 200)]).astype(np.uint8) * ~MASK
unit = st.floats(0, 0.999)


def moved(choices, geometry="corrected"):
    matrix = torch.from_numpy(inverse_move(MASK, np.array(choices), geometry)).float()
    return composite(torch.from_numpy(IMAGE)[None], torch.from_numpy(MASK)[None], matrix[None])[0].numpy()


def is_object(image):
    return image[2] < 100


def test_a_shift_moves_the_object_fills_its_place_and_leaves_the_rest():
    result = moved([0.5, 0.99, 0.99])  # as far right and down as the box can go
    target = np.roll(MASK, (12, 22), (0, 1))
    assert np.array_equal(result[:, ~(MASK | target)], IMAGE[:, ~(MASK | target)])
    assert (result[:, target] == 0).all()
    result = moved([0.5, 0, 0])  # 4 left and 6 up
    assert np.array_equal(is_object(result), np.roll(MASK, (-6, -4), (0, 1)))
    assert np.array_equal(result[:, 8, 8], IMAGE[:, 14, 12])


def test_a_mirror_is_about_the_images_centre_line():
    result, changed = moved([0.9, 0, 0]), MASK | MASK[:, ::-1]
    assert np.array_equal(result, np.where(changed, IMAGE[:, :, ::-1], IMAGE))


@given(unit, unit)
def test_a_turn_keeps_the_object_on_its_centre(angle, scale):
    rows, columns = np.nonzero(is_object(moved([0, angle, scale])))
    assert (rows.mean(), columns.mean()) == pytest.approx((8.5, 6.5), abs=0.3)
    assert 0.4 * 36 < len(rows) < 1.7 * 36


def test_the_published_geometry_shifts_much_further():
    mask = np.zeros((32, 32), bool)
    mask[4:25, 4:25] = True
    furthest = [
        -inverse_move(mask, np.array([0.5, 0.999, 0]), geometry)[0, 2] for geometry in ("corrected", "published")
    ]
    assert furthest == [7, 26]


def test_the_map_is_the_class_weights_over_the_last_feature_map():
    model, images, labels = network(), torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8), torch.tensor([2, 0, 7])
    expected = torch.einsum(
        "nk,nkhw->nhw", model.head.weight[labels], model.backbone(model.normalised(images))
    ).detach()
    expected -= expected.amin((1, 2), keepdim=True)
    torch.testing.assert_close(activation_maps(model, images, labels), expected / expected.amax((1, 2), keepdim=True))
    model.head.weight.data.zero_()
    assert foreground(activation_maps(model, images, labels), 0.75).all()


@pytest.mark.parametrize(("model", "cap"), [("cifar_resnet8", None), ("timm/test_convnext", 9), ("cifar_resnet8", 1)])
def test_each_class_gets_its_number_of_new_images(tiny_set, tmp_path, model, cap):
    run = train(
        "cam-drs",
        tiny_set,
        tmp_path,
        f"model={model}",
        "image_size=64",
        "epochs=1",
        f"stages.cam.action.cap={cap or 'null'}",
    )
    made = np.bincount(GeneratedImages(run / "generated" / "cam").store().labels, minlength=len(COUNTS)).tolist()
    assert made == {None: [2, 16, 23, 27, 29, 30], 9: [0, 0, 0, 9, 9, 9], 1: [0] * 6}[cap]
    if cap != 1:
        assert Image.open(run / "cam.png").width > 2 * cam.PICTURED_RESULTS


ON_PHOTOS = ("image_size=66", "epochs=1", "stages.cam.action.cap=12")


def generated_by(data, out):
    run = train("cam-drs", data, out, *ON_PHOTOS)
    return GeneratedImages(run / "generated" / "cam").store()


@pytest.mark.usefixtures("no_reports")
def test_photos_give_small_jpegs_in_batches_of_one_shape_on_any_number_of_threads(photo_set, tmp_path, monkeypatch):
    shapes = []
    monkeypatch.setattr(cam, "SOURCES_PER_BATCH", 5)
    monkeypatch.setattr(cam, "activation_maps", lambda *given: shapes.append(given[1].shape) or activation_maps(*given))
    lossy = generated_by(photo_set, tmp_path / "lossy")
    assert len(shapes) > 2
    assert set(shapes) == {(5, 3, 66, 66)}
    assert set(lossy.index["encoding"]) == {JPEG}

    monkeypatch.setattr(cam, "LARGEST_LOSSLESS_SIDE", 1000)
    monkeypatch.setattr(cam, "_threads", lambda context: 3)
    lossless = generated_by(photo_set, tmp_path / "lossless")
    assert set(lossless.index["encoding"]) == {PNG}
    assert lossy.index["length"].sum() < lossless.index["length"].sum() / 3
    assert np.array_equal(lossy.labels, lossless.labels)
    for pixels, exact, label in zip(lossy.all_pixels(), lossless.all_pixels(), lossy.labels, strict=True):
        assert np.abs(pixels.astype(int) - exact).mean() < 3
        assert np.abs(np.mean(picture(label, 0), axis=(0, 1)) - pixels.mean((0, 1))).max() < 45  # its class's colour


@pytest.mark.usefixtures("no_reports")
def test_a_run_that_stopped_with_lossless_parts_continues_with_them(photo_set, tmp_path, monkeypatch):
    monkeypatch.setattr(cam, "IMAGES_PER_PART", 16)
    first_part = tmp_path / "generated" / "cam" / "part-000000.npy"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(cam, "LARGEST_LOSSLESS_SIDE", 1000)
        earlier_release.setattr(StopRequests, "pending", lambda *_: first_part.exists())
        train("cam-drs", photo_set, tmp_path, *ON_PHOTOS)
    store = generated_by(photo_set, tmp_path)
    assert np.bincount(store.labels).tolist() == [0, 0, 12, 12, 12, 12]
    assert np.array_equal(store.index["encoding"], np.where(store.index["shard"] == 0, PNG, JPEG))
