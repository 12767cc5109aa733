import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from longtail.data_prep.shard_set import ShardSet
from longtail.trainer.load.augment import augmented
from longtail.trainer.load.loader import Loader
from longtail.trainer.load.views import centre_view, random_boxes, resized_box
from longtail.trainer.plan.plan import Step
from longtail.trainer.settings.images import Augment, Preprocessing

CPU = torch.device("cpu")
EVERYTHING = {"jitter": 0.4, "randaugment_ops": 2, "cutout": 0.3}
NOISE = np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8)


def steps_over(*batches):
    return [Step(np.array(rows), np.zeros(len(rows)), 0, (0, 0, 0), number) for number, rows in enumerate(batches)]


def loaded(folder, steps, augment, local=slice(None), **options):
    loader = Loader(ShardSet(folder).split("train"), 32, Preprocessing(), CPU, **options)
    return torch.stack([images for _, images in loader.training(steps, local, augment)])


@pytest.mark.parametrize("crop", ["resized", "pad"])
def test_pixels_do_not_depend_on_slices_or_workers(photo_set, crop):
    steps, augment = steps_over(*np.random.default_rng(0).integers(65, size=(2, 136))), Augment(crop=crop, **EVERYTHING)
    whole = loaded(photo_set, steps, augment)
    assert torch.equal(loaded(photo_set, steps, augment, workers=3), whole)
    quarters = [loaded(photo_set, steps, augment, slice(start, start + 34)) for start in range(0, 136, 34)]
    assert torch.equal(torch.cat(quarters, dim=1), whole)


@pytest.mark.parametrize(
    "only", [{"crop": "resized"}, {"padding": 4}, *({key: value} for key, value in EVERYTHING.items())]
)
def test_draws_of_one_image_differ(photo_set, only):
    augment = Augment(**{"crop": "pad", "padding": 0, "mirror": False} | only)
    images = loaded(photo_set, steps_over([5] * 8, [5] * 8), augment)
    assert len(images.flatten(0, 1).unique(dim=0)) >= 12


def test_decoding_by_torchvision_gives_the_same_crops(photo_set):
    steps = steps_over(range(16))
    difference = loaded(photo_set, steps, Augment(), gpu_decode=True).float() - loaded(photo_set, steps, Augment())
    assert difference.abs().max() <= 4


def test_padding_and_mirroring_give_every_window_and_no_other():
    image = NOISE[:8, :8]
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)))
    windows = {padded[y : y + 8, x : x + 8][:, ::way].tobytes() for y in range(5) for x in range(5) for way in (1, -1)}
    batch = torch.from_numpy(np.repeat(image[None], 600, 0))
    result = augmented(batch, Augment(crop="pad", padding=2), np.random.default_rng(0), 600, slice(None))
    assert {one.permute(1, 2, 0).numpy().tobytes() for one in result} == windows


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), min_size=1, max_size=20), st.integers(0, 99))
def test_a_box_lies_within_its_image(sizes, seed):
    boxes = random_boxes(*np.array(sizes, np.uint16).T, 0.08, np.random.default_rng(seed))
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] > 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= sizes).all()


def test_boxes_are_distributed_like_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(3, 375, 500)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)])
    ours = random_boxes(np.full(3000, 375), np.full(3000, 500), 0.08, np.random.default_rng(0))
    assert np.abs(np.percentile(ours, [10, 50, 90], axis=0) - np.percentile(theirs, [10, 50, 90], axis=0)).max() < 14


@pytest.mark.parametrize("size", [32, 224])
def test_views_match_pillows_antialiased_ones(size):
    image = Image.fromarray(NOISE)
    expected = image.crop((20, 10, 200, 140)).resize((size, size), Image.Resampling.BILINEAR)
    assert np.abs(resized_box(NOISE, [10, 20, 130, 180], size).astype(int) - np.asarray(expected)).max() <= 1
    usual = transforms.CenterCrop(size)(transforms.Resize(int(size / 0.875))(image))
    assert np.abs(centre_view(NOISE, size, Preprocessing()).astype(int) - np.asarray(usual)).max() <= 1
