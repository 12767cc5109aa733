"""Each augmentation beside torchvision's."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from longtail.trainer.config.settings.images import Augment
from longtail.trainer.data.augment import augmented
from longtail.trainer.data.operations import apply_operations, jittered, recoloured
from longtail.trainer.data.policies import AMOUNTS, autoaugment, randaugment
from longtail.trainer.data.warps import random_affine

SIDE = 32
_blobs = Image.fromarray(np.random.default_rng(0).integers(30, 200, (6, 6, 3), np.uint8))
IMAGE = tv.pil_to_tensor(_blobs.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
NEAREST = v2.InterpolationMode.NEAREST


def copies(count, image=IMAGE):
    return image.expand(count, -1, -1, -1).clone(memory_format=torch.channels_last)


def draws(count, background=(0, 0, 0), **settings):
    augment, images = Augment(**{"mirror": False} | settings), copies(count).permute(0, 2, 3, 1)
    return augmented(images, augment, np.random.default_rng(0), count, slice(None), background)


def shares(images, candidates):
    """How often each candidate occurs. Every image must be one of them."""
    matches = torch.stack([(images == candidate).flatten(1).all(1) for candidate in candidates])
    assert matches.any(0).all()
    return matches.float().mean(1).tolist()


def assert_drawn_like(ours, transform):
    """A Kolmogorov-Smirnov test, at the 0.1% level, on each of a few statistics of the augmented images."""
    torch.manual_seed(0)
    theirs = torch.stack([transform(IMAGE) for _ in ours])

    def statistics(images):
        change = (images - IMAGE).abs().mean((1, 2, 3))
        return change, images.mean((1, 2, 3)), images.std((2, 3)).mean(1), images.std(1).mean((1, 2))

    for one, other in zip(statistics(ours.float().contiguous()), statistics(theirs.float()), strict=True):
        one, other, cuts = one.round(decimals=1), other.round(decimals=1), torch.arange(256)[:, None]
        assert ((one <= cuts).sum(1) - (other <= cuts).sum(1)).abs().max() < 1.95 * (2 * len(ours)) ** 0.5


def test_padding_and_mirroring_give_every_window_and_no_other():
    padded = tv.pad(IMAGE, [2])
    windows = [tv.crop(padded, top, left, SIDE, SIDE) for top in range(5) for left in range(5)]
    found = shares(draws(600, crop="pad", padding=2, mirror=True), [*windows, *map(tv.horizontal_flip, windows)])
    assert min(found) > 0


def test_the_two_flips_are_independent():
    mirrored = tv.horizontal_flip(IMAGE)
    candidates = [IMAGE, mirrored, tv.vertical_flip(IMAGE), tv.vertical_flip(mirrored)]
    assert shares(draws(800, mirror=True, vertical_flip=True), candidates) == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize("limit", [15, 180])
def test_rotation_is_uniform_up_to_its_limit(limit):
    angles = torch.linspace(-1.2 * limit, 1.2 * limit, 289)
    angles = angles[angles.abs() <= 180]
    theirs = torch.stack([tv.rotate(IMAGE, angle, v2.InterpolationMode.BILINEAR) for angle in angles.tolist()])
    distances, nearest = torch.cdist(draws(300, rotation=limit).flatten(1).float(), theirs.flatten(1).float(), 1).min(1)
    assert distances.max() / IMAGE.numel() < 2
    found = angles[nearest].quantile(torch.tensor([0, 0.25, 0.5, 0.75, 1])) / limit
    assert found.tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.12)


@pytest.mark.parametrize(("crop", "colour"), [("resized", [1, 2, 3]), ("pad", [0, 0, 0])])
def test_rotation_uncovers_the_colour_of_the_padding(crop, colour):
    corners = draws(40, background=(1, 2, 3), rotation=180, crop=crop)[:, :, 0, 0]
    assert (corners == torch.tensor(colour)).all(1).float().mean() > 0.8


@pytest.mark.parametrize("magnitude", [3, 9, 30])
@pytest.mark.parametrize("image", [IMAGE, IMAGE * 0 + 77, IMAGE[:, :2, :2]], ids=["photo", "blank", "tiny"])
def test_randaugments_operations_are_torchvisions(magnitude, image):
    side = image.shape[-1]
    choices = np.array(list(itertools.product((np.arange(len(AMOUNTS)) + 0.5) / len(AMOUNTS), (0, 0.9))))
    names, amounts = randaugment(choices, magnitude, side)
    apply_operations(ours := copies(len(choices), image), names, amounts)
    theirs = v2.RandAugment()
    space = theirs._AUGMENTATION_SPACE.items()
    for found, ((name, (levels, signed)), sign) in zip(ours, itertools.product(space, (-1, 1)), strict=True):
        amount = 0.0 if levels(31, side, side) is None else float(levels(31, side, side)[magnitude])
        amount *= sign if signed else 1
        if name.startswith("Translate"):  # ours is up to 0.45 of the side and rounded, theirs 150/331 and cut off
            amount = round(amount * 0.45 * 331 / 150)
        if name == "Rotate":  # the other way round, which a random sign hides
            amount = -amount
        expected = theirs._apply_image_or_video_transform(image, name, amount, NEAREST, {"others": 128})
        if name.startswith("Shear"):  # ours is about the centre, and theirs about a corner
            shear = np.degrees(np.arctan([amount * (name[-1] == axis) for axis in "XY"])).tolist()
            expected = tv.affine(image, 0, [0, 0], 1, shear, fill=128)
        assert (found.int() - expected).abs().max() <= 1, name


@pytest.fixture
def rounds(monkeypatch):
    """The operations' names and amounts, for each round that is drawn."""
    seen = []
    monkeypatch.setattr("longtail.trainer.data.augment.apply_operations", lambda images, *drawn: seen.append(drawn))
    return seen


def test_randaugment_draws_operations_and_signs_evenly_and_anew_in_each_round(rounds):
    draws(4200, randaugment_ops=2, randaugment_magnitude=20)
    (names, amounts), (second_names, _) = rounds
    assert np.unique(names, return_counts=True)[1] == pytest.approx([300] * 14, rel=0.2)
    assert (names == second_names).mean() == pytest.approx(1 / 14, rel=0.2)
    assert np.percentile(amounts[names == "rotate"], [40, 60]) == pytest.approx([-20, 20])


def test_randaugments_magnitude_deviates_within_its_range(rounds):
    for magnitude in (15, 30):
        draws(4000, randaugment_ops=1, randaugment_magnitude=magnitude, randaugment_deviation=3)
    middle, top = (np.abs(degrees[names == "rotate"]) for names, degrees in rounds)
    assert (middle.mean(), middle.std()) == pytest.approx((15, 3), abs=0.5)
    assert top.min() < np.percentile(top, 60) == top.max() == 30


@pytest.mark.parametrize(("policy", "name"), [("cifar", "CIFAR10"), ("imagenet", "IMAGENET")])
def test_each_of_autoaugments_sub_policies_is_torchvisions(monkeypatch, policy, name):
    theirs = v2.AutoAugment(v2.AutoAugmentPolicy[name], fill=128)
    choices = np.random.default_rng(0).random((200, 5), np.float32)
    choices[:, 0] = (np.arange(200) % 25 + 0.5) / 25
    ours = copies(200)
    for operations in autoaugment(choices, policy, SIDE):
        apply_operations(ours, *operations)
    for number, (found, (_, *numbers)) in enumerate(zip(ours, choices.tolist(), strict=True)):
        # Torchvision draws whether an operation applies, and only then, if it has one, its sign.
        script = []
        for (operation, chance, _), applies, sign in zip(
            theirs._policies[number % 25], numbers[::2], numbers[1::2], strict=True
        ):
            script += [applies, sign] if applies <= chance and theirs._AUGMENTATION_SPACE[operation][1] else [applies]
        monkeypatch.setattr(torch, "randint", lambda *_, pick=number % 25: pick)
        monkeypatch.setattr(torch, "rand", lambda *_, script=script: script.pop(0))
        assert ((found.int() - theirs(IMAGE)).abs() > 2).float().mean() < 0.01, theirs._policies[number % 25]


def test_autoaugment_draws_like_torchvisions():
    assert_drawn_like(draws(1000, autoaugment="cifar"), v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=128))


def test_jitter_is_torchvisions_four_adjustments():
    random = np.random.default_rng(0)
    factors, turns = random.uniform(0.2, 1.8, (30, 3)).astype(np.float32), random.uniform(-0.5, 0.5, 30)
    ours = jittered(copies(30), np.column_stack([factors, turns]).astype(np.float32))
    for found, (brightness, contrast, saturation), turn in zip(ours, factors.tolist(), turns.tolist(), strict=True):
        expected = tv.adjust_contrast(tv.adjust_brightness(IMAGE / 255, brightness), contrast)
        assert (found - 255 * tv.adjust_hue(tv.adjust_saturation(expected, saturation), turn)).abs().max() < 0.6


@pytest.mark.parametrize(("jitter", "hue", "probability"), [(0.4, 0, 1), (0, 0.1, 1), (0.4, 0.1, 0.8)])
def test_jitter_draws_like_torchvisions(jitter, hue, probability):
    ours = draws(600, jitter=jitter, hue=hue, jitter_probability=probability)
    assert (ours == IMAGE).flatten(1).all(1).float().mean() == pytest.approx(1 - probability, abs=0.05)
    theirs = v2.RandomApply([v2.ColorJitter(jitter, jitter, jitter, hue)], probability)
    assert_drawn_like(ours, lambda image: (255 * theirs(image / 255)).round())


def test_greyscale_is_pillows_at_its_probability():
    images, grey = draws(600, greyscale=0.2), tv.pil_to_tensor(tv.rgb_to_grayscale(tv.to_pil_image(IMAGE), 3))
    changed = images[(images != IMAGE).flatten(1).any(1)]
    assert len(changed) / 600 == pytest.approx(0.2, abs=0.05)
    assert (changed.int() - grey).abs().max() <= 1


@pytest.mark.parametrize(("fill", "value"), [("grey", 128), ("black", 0)])
def test_cutout_erases_one_square_that_the_edges_clip(fill, value):
    spans = [(max(0, centre - 8), min(SIDE, centre + 8) - max(0, centre - 8)) for centre in range(SIDE + 1)]
    images = draws(300, cutout=0.5, cutout_fill=fill)
    tops = set()
    for image in images:
        rows, columns = (image == value).all(0).nonzero().T
        (top, height), (left, width) = found = [(int(at.min()), int(at.max() - at.min()) + 1) for at in (rows, columns)]
        assert set(found) <= set(spans)
        assert torch.equal(image, tv.erase(IMAGE, top, left, height, width, torch.tensor(value)))
        tops.add((top, height))
    assert len(tops) > 30


STILL = {"crop": "affine", "zoom": (1, 1), "shift": 0, "shear": 0, "stretch": 0}


def test_an_affine_crop_zooms_and_turns_as_torchvision_does():
    assert torch.equal(draws(2, **STILL), copies(2))
    zoomed = tv.affine(IMAGE, 0, [0, 0], 1.3, [0], v2.InterpolationMode.BILINEAR)
    assert (draws(2, **STILL | {"zoom": (1.3, 1.3)}).int() - zoomed).abs().max() <= 1
    turned = torch.stack([tv.rotate(IMAGE, angle / 2, v2.InterpolationMode.BILINEAR) for angle in range(-40, 41)])
    errors = (draws(40, **STILL, rotation=20)[:, None].float() - turned)[..., 8:24, 8:24].abs().mean((2, 3, 4))
    assert errors.amin(1).max() < 1
    assert errors.argmin(1).min() < 10 < 70 < errors.argmin(1).max()


def test_an_affine_crop_reflects_the_image_past_its_edges():
    reflected = np.pad(IMAGE.numpy(), ((0, 0), (16, 16), (16, 16)), "symmetric")
    halved = torch.from_numpy(reflected).float().view(3, SIDE, 2, SIDE, 2).mean((2, 4))
    assert (draws(1, **STILL | {"zoom": (0.5, 0.5)}) - halved).abs().max() <= 0.5


def test_an_affine_crop_keeps_within_its_limits():
    augment = Augment(crop="affine", zoom=(0.8, 1.5), shift=0.1, shear=0.2, stretch=0.3)
    inverse = random_affine(augment, np.random.default_rng(0).random((4000, 6)), SIDE)
    found = {
        (0.8, 1.5): np.linalg.det(inverse[:, :, :2]) ** -0.5,
        (-0.1, 0.1): inverse[:, :, 2] / SIDE,
        (-0.2, 0.2): inverse[:, 0, 1] / inverse[:, 1, 1],
        (-0.3, 0.3): np.log(inverse[:, 0, 0] / inverse[:, 1, 1]),
    }
    for limits, values in found.items():
        assert (values.min(), values.max()) == pytest.approx(limits, abs=0.005)


def test_the_linear_change_of_colour():
    ones, none = np.ones(1), np.zeros((1, 3))
    assert (recoloured(copies(1), 1.6 * ones, ones, none).int() - tv.adjust_saturation(IMAGE, 1.6)).abs().max() <= 2
    expected = (127.5 + 0.5 * (IMAGE - 127.5) + torch.tensor([9, 0, -9])[:, None, None]).clamp(0, 255)
    assert (recoloured(copies(1), ones, ones / 2, np.array([[9, 0, -9]])) - expected).abs().max() <= 0.501
    lighter = (draws(300, crop="pad", padding=0, brightness=0.05).float() - IMAGE).mean((2, 3))
    assert lighter.std(1).max() < 0.1
    assert (lighter.min().item(), lighter.max().item()) == pytest.approx((-12.75, 12.75), abs=0.5)
