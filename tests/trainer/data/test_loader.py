import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.decoding import Decoder
from longtail.trainer.data.loader import Loader
from longtail.trainer.data.views import centre_view, evaluation_view
from longtail.trainer.plan.plan import Step
from tests.helpers import ROOT

pytestmark = pytest.mark.processes

CPU = torch.device("cpu")
EVERYTHING = {
    "vertical_flip": True,
    "rotation": 30,
    "autoaugment": "cifar",
    "randaugment_ops": 2,
    "randaugment_deviation": 2,
    "jitter": 0.4,
    "hue": 0.1,
    "jitter_probability": 0.8,
    "greyscale": 0.2,
    "cutout": 0.3,
}
THREE_VIEWS = [Augment(), Augment(crop="pad"), Augment()]


def steps_over(*batches):
    return [Step(np.array(rows), np.zeros(len(rows)), 0, (0, 0, 0), number) for number, rows in enumerate(batches)]


def loader_of(folder, size=32, fit="crop", **options):
    return Loader(ShardSet(folder).split("train"), size, Preprocessing(fit=fit), CPU, **options)


def loaded(folder, steps, augment, local=slice(None), **options):
    return torch.stack([images for _, (images,) in loader_of(folder, **options).views(steps, local, [augment])])


def viewed(folder, steps, augments, local=slice(None), **options):
    """Steps × views × images × 3 × size × size."""
    return torch.stack([torch.stack(views) for _, views in loader_of(folder, **options).views(steps, local, augments)])


@pytest.mark.parametrize(("data", "size"), [("photo_set", 32), ("photo_set", 66), ("tiny_set", 16)])
def test_pixels_do_not_depend_on_slices_or_workers(request, data, size):
    folder, augments = request.getfixturevalue(data), [Augment(crop=crop, **EVERYTHING) for crop in ("resized", "pad")]
    steps = steps_over(*np.random.default_rng(0).integers(65, size=(2, 68)))
    whole = viewed(folder, steps, augments, size=size)
    assert torch.equal(viewed(folder, steps, augments, size=size, workers=3), whole)
    quarters = [viewed(folder, steps, augments, slice(start, start + 17), size=size) for start in range(0, 68, 17)]
    assert torch.equal(torch.cat(quarters, dim=2), whole)


def test_windows_of_the_image_size_hold_unchanged_pixels_from_every_place(tiny_set):
    stored = torch.from_numpy(next(iter(ShardSet(tiny_set).split("train").all_pixels())).copy()).permute(2, 0, 1)
    augment = Augment(crop="window", min_area=0.5625, mirror=False)
    windows = loaded(tiny_set, steps_over([0] * 400), augment, size=12)[0]
    possible = torch.stack([stored[:, top : top + 12, left : left + 12] for top in range(5) for left in range(5)])
    assert torch.equal(windows.unique(dim=0), possible.unique(dim=0))


def test_workers_never_write_over_a_batch_that_is_in_use(photo_set):
    steps = steps_over(*np.arange(60).reshape(30, 2))
    assert torch.equal(loaded(photo_set, steps, Augment(), workers=2), loaded(photo_set, steps, Augment()))


@pytest.mark.parametrize("crop", ["resized", "pad"])
def test_draws_of_one_image_differ_between_rows_steps_and_views(photo_set, crop):
    images = viewed(photo_set, steps_over([5] * 4, [5] * 4), [Augment(crop=crop, mirror=False)] * 2)
    assert len(images.flatten(0, 2).unique(dim=0)) >= 14


@pytest.mark.parametrize("first", [0, 1])
def test_views_share_one_decoding_and_the_first_is_the_plain_batch(photo_set, monkeypatch, first):
    steps, reads, pixels = steps_over(range(8)), [], ImageStore.decoded
    alone = loaded(photo_set, steps, THREE_VIEWS[first], size=66)
    monkeypatch.setattr(ImageStore, "decoded", lambda store, row, *more: reads.append(row) or pixels(store, row, *more))
    assert torch.equal(viewed(photo_set, steps, THREE_VIEWS[first:], size=66)[:, 0], alone)
    assert reads == list(range(8))


def test_small_images_are_cropped_in_batches_to_the_same_bytes(tiny_set, monkeypatch):
    steps, loader = steps_over(range(16)), loader_of(tiny_set, 16)
    assert loader._crop_source == loader._from_resident_images
    resident = viewed(tiny_set, steps, THREE_VIEWS, size=16)
    monkeypatch.setattr("longtail.trainer.data.loader.RESIDENT_BYTES", 0)
    assert torch.equal(viewed(tiny_set, steps, THREE_VIEWS, size=16), resident)


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_decoding_by_torchvision_gives_the_same_crops(photo_set, fit):
    ours, theirs = (
        viewed(photo_set, steps_over(range(16)), THREE_VIEWS, fit=fit, gpu_decode=on) for on in (False, True)
    )
    assert (ours.float() - theirs).abs().max() <= 4


@pytest.mark.parametrize("fit", ["pad", "squash"])
@pytest.mark.parametrize("augment", [{"min_area": 1}, {"crop": "pad", "padding": 0}])
def test_training_fits_an_image_as_evaluation_does(photo_set, fit, augment):
    (trained,) = loaded(photo_set, steps_over(range(16)), Augment(mirror=False, **augment), fit=fit).float()
    (fitted,), (cropped,) = (loader_of(photo_set, fit=one).evaluation([np.arange(16)]) for one in (fit, "crop"))
    assert (trained - fitted).abs().mean() < (trained - cropped).abs().mean() / 4


@pytest.mark.parametrize(
    "settings", [{}, {"resizer": "torch"}, {"fit": "pad"}, {"fit": "squash"}, {"five_crops": True}]
)
@pytest.mark.parametrize(("size", "workers"), [(32, 0), (66, 1)])
def test_evaluation_sees_what_predict_sees(photo_set, settings, size, workers):
    store, preprocessing = ShardSet(photo_set).split("train"), Preprocessing(**settings)
    loader = Loader(store, size, preprocessing, CPU, workers)
    for batches, view in ((loader.evaluation, evaluation_view), (loader.centres, centre_view)):
        (images,) = batches([np.arange(14)])
        expected = [view(store.pixels(row), size, preprocessing) for row in range(14)]
        assert np.array_equal(images.movedim(-3, -1), expected)


IN_A_CONTAINER = """
import subprocess, sys, torch
from tests.trainer.data.test_loader import Augment, loaded, steps_over

steps = steps_over(range(64))
expected = loaded(sys.argv[1], steps, Augment(), size=128)
for workers, room in ((2, "size=1m"), (3, "size=80k"), (1, "ro")):
    subprocess.run(["mount", "-t", "tmpfs", "-o", room, "tmpfs", "/dev/shm"], check=True)
    assert torch.equal(loaded(sys.argv[1], steps, Augment(), size=128, workers=workers), expected)
"""


def test_loading_goes_on_with_a_dev_shm_smaller_than_a_batch(photo_set):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*own_mounts, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*own_mounts, sys.executable, "-c", IN_A_CONTAINER, photo_set]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr
    notes = done.stderr.splitlines()
    assert [note.split(",")[0] for note in notes] == ["Loading with 1 of 3 workers", "Loading with 0 of 1 workers"]
    assert all("--shm-size" in note for note in notes)


def test_workers_never_collect_their_parents_garbage(photo_set, tmp_path, monkeypatch):
    """Freeing a CUDA object in a forked worker would abort it."""

    class Garbage:
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    fill = Decoder.fill
    monkeypatch.setattr(Decoder, "fill", lambda *arguments: (gc.collect(), fill(*arguments)))
    gc.disable()
    try:
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        loaded(photo_set, steps_over(range(4)), Augment(), workers=1)
    finally:
        gc.enable()
    gc.collect()
    assert [file.name for file in tmp_path.iterdir()] == [str(os.getpid())]
