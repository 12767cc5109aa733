import json
import pickle
import sys
from itertools import islice
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

import longtail
from longtail.trainer.data.loader import Loader
from tests import samples
from tests.helpers import ROOT, need_extra, run_process, train

EXAMPLES = ROOT / "examples"
SAMPLERS = ["instance", "class-balanced", "square-root", "progressive", "over-sampling", "under-sampling"]
COUNTS = torch.tensor([100, 30, 8, 2])
# Runs a script, and writes down the rows that its rank reads from the set.
RECORDER = """
import json, os
from longtail.data_prep.dataset.shard_set import ImageStore

rows, read = [], ImageStore._pread
ImageStore._pread = lambda store, row: rows.append(int(row)) or read(store, row)
exec(open({script!r}).read())
json.dump(rows, open(f"rows-{{os.environ['LOCAL_RANK']}}.json", "w"))
"""


def trained_batches(data, out, *overrides):
    """Return the rows and the pixels of each step of a real run."""
    seen, views = [], Loader.views

    def recording(*arguments):
        for step, (images,) in views(*arguments):
            seen.append((step.rows.tolist(), images.clone()))
            yield step, [images]

    with mock.patch.object(Loader, "views", recording):
        train("ce", data, out, *overrides)
    return seen


def rows_by_step(example, launcher, data, folder):
    """Run an example on two ranks, and return the sorted rows that they read for each step of 16 images."""
    (folder / "recorder.py").write_text(RECORDER.format(script=str(EXAMPLES / example)))
    done = run_process(sys.executable, *launcher, "recorder.py", data, cwd=folder)
    assert done.returncode == 0, done.stderr
    by_rank = [np.reshape(json.loads((folder / f"rows-{rank}.json").read_text()), (-1, 8)) for rank in range(2)]
    return np.sort(np.hstack(by_rank)).tolist()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("example", "launcher", "sampler"),
    [
        ("loop_ddp.py", "-m torch.distributed.run --standalone --nproc-per-node 2", "square-root"),
        ("loop_accelerate.py", "-m accelerate.commands.launch --multi_gpu --num_processes 2", "class-balanced"),
        ("loop_lightning.py", "", "instance"),
    ],
    ids=["ddp", "accelerate", "lightning"],
)
def test_an_example_on_two_ranks_draws_the_rows_that_train_draws(
    example, launcher, sampler, photo_set, tmp_path, no_reports, monkeypatch
):
    if not launcher:
        need_extra("lightning")
    expected = trained_batches(photo_set, tmp_path / "run", "batch_size=16", f"stages.0.sampler={sampler}")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert rows_by_step(example, launcher.split(), photo_set, tmp_path) == [sorted(rows) for rows, _ in expected]


def test_the_loader_gives_the_pixels_that_train_gets(photo_set, tmp_path, no_reports):
    overrides = "seed=3", "stages.0.sampler=progressive", "augment={crop: resized, min_area: 0.3, jitter: 0.2}"
    expected = trained_batches(photo_set, tmp_path / "run", "preset=photos", *overrides)
    options = {"seed": 3, "epochs": 2, "augment": {"min_area": 0.3, "jitter": 0.2}, "normalise": False, "world_size": 2}
    first = longtail.data_loader(photo_set, 8, "progressive", 16, rank=0, **options)
    second = longtail.data_loader(photo_set, 8, "progressive", 16, rank=1, decoded_cache_gb=0.01, **options)
    halves = [pair for _ in range(2) for pair in zip(first, second, strict=True)]
    assert len(halves) == 2 * len(first)
    for (rows, pixels), pair in zip(expected, halves, strict=True):
        images, labels = map(torch.cat, zip(*pair, strict=True))
        assert torch.equal(images, pixels)
        assert labels.tolist() == first.dataset.labels[rows].tolist()


def test_the_loader_resumes_after_the_last_batch_that_it_yielded(photo_set):
    whole, stopped, resumed = (longtail.data_loader(photo_set, 8, image_size=16, workers=n) for n in (0, 1, 0))
    expected = [*whole, *whole]
    batches = list(islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    for epoch in range(2):
        resumed.set_epoch(epoch)
        batches += resumed
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_lightning_resumes_the_loader_within_an_epoch(photo_set, tmp_path):
    need_extra("lightning")
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self, seen):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), seen

        def training_step(self, batch, number):
            self.seen.append(batch[0])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(steps, checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = lightning.Trainer(max_steps=steps, logger=False, enable_progress_bar=False, callbacks=[saving])
        trainer.fit(Recorder(seen := []), longtail.data_loader(photo_set, 16, image_size=16), ckpt_path=checkpoint)
        return seen

    whole = fit(10)
    torch.testing.assert_close(fit(10, tmp_path / "step=6.ckpt"), whole[6:], rtol=0, atol=0)


def test_evaluation_batches_hold_each_image_once_as_torchvision_normalises_it(tiny_set):
    from torchvision import transforms

    statistics = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(**statistics)])
    options = {"split": "test", "preprocessing": statistics | {"crop_fraction": 1}, "world_size": 2}
    first, second = (longtail.data_loader(tiny_set, 10, image_size=16, rank=rank, **options) for rank in range(2))
    assert (len(first), len(second)) == (2, 1)
    (one, three), (two,) = first, second
    expected = next(iter(DataLoader(longtail.ShardDataset(tiny_set, "test", transform), 100)))
    torch.testing.assert_close(list(map(torch.cat, zip(one, two, three, strict=True))), expected)


def test_the_data_set_gives_the_files_and_numbers_only_trained_classes(tmp_path):
    samples.fill(tmp_path / "all" / "train", {"ant": 3, "cat": 2})
    samples.fill(tmp_path / "all" / "test", {"ant": 1, "bee": 2, "cat": 2}, first=50)
    data = longtail.shard(tmp_path / "all", out=tmp_path / "set", holdout=0, workers=1)
    dataset = pickle.loads(pickle.dumps(longtail.ShardDataset(data, "test")))
    assert (dataset.classes, dataset.counts.tolist()) == (["ant", "cat"], [1, 2])
    files = [file for file in tmp_path.glob("all/test/*/*") if file.parent.name != "bee"]
    items = {(image.tobytes(), dataset.classes[label]) for image, label in dataset}
    assert items == {(Image.open(file).tobytes(), file.parent.name) for file in files}


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=60),
    st.sampled_from(SAMPLERS),
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.integers(0, 8),
)
def test_ranks_share_one_order_and_resume_it_on_any_number_of_ranks(labels, name, world_sizes, done):
    def ranks(size):
        samplers = [longtail.ClassAwareSampler(labels, name, 5, rank, size, epochs=3) for rank in range(size)]
        for sampler in samplers:
            sampler.set_epoch(1)
        return samplers

    order, (before, after) = list(ranks(1)[0]), map(ranks, world_sizes)
    drawn = [row for rows in zip(*(list(islice(sampler, done)) for sampler in before), strict=True) for row in rows]
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
        sampler.set_epoch(1)
    drawn += [row for rows in zip(*after, strict=True) for row in rows]
    assert drawn == order[: len(drawn)]
    assert len(order) - len(drawn) < len(after)


def test_the_samplers_state_can_leave_out_what_workers_drew_ahead():
    stopped, resumed, whole = (longtail.ClassAwareSampler(range(40), "instance", 0, 1, 2) for _ in range(3))
    drawn = list(islice(stopped, 12))
    resumed.load_state_dict(stopped.state_dict(images_done=4))
    assert drawn[:4] + list(resumed) == list(whole) != list(whole)


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [
        ("cs-ce", {}, lambda logits, labels: F.cross_entropy(logits, labels, 1 / COUNTS)),
        ("cb-ce", {"beta": 0.9}, lambda logits, labels: F.cross_entropy(logits, labels, 1 / (1 - 0.9**COUNTS))),
        ("balanced-softmax", {}, lambda logits, labels: F.cross_entropy(logits + COUNTS.log(), labels)),
        (
            "ldam",
            {"scale": 30},
            lambda cosines, labels: F.cross_entropy(
                30 * (cosines - F.one_hot(labels) * 0.5 * (2 / COUNTS) ** 0.25), labels
            ),
        ),
    ],
)
def test_a_criterion_is_its_formula_even_under_autocast(name, settings, formula):
    logits, labels = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)).bfloat16(), torch.arange(9) % 4
    with torch.autocast("cpu"):
        value = longtail.criterion(name, COUNTS, **settings).half()(logits, labels)
    torch.testing.assert_close(value, formula(logits.float(), labels))


@pytest.mark.parametrize("name", ["focal", "cb-focal", "seql", "cdt", "prior-smoothing", "influence-balanced"])
def test_a_step_against_a_criterions_gradient_favours_the_label(name):
    logits = torch.zeros(4, 4, requires_grad=True)
    longtail.criterion(name, COUNTS)(logits, torch.tensor([0, 0, 1, 2]), torch.full((4, 3), 1e-5)).backward()
    assert logits.grad.argmin(1).tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda data: longtail.criterion("bcl", COUNTS), "only longtail.train"),
        (lambda data: longtail.criterion("ride", COUNTS), "only longtail.train"),
        (lambda data: longtail.criterion("ldam", [3, 0]), "none may be 0"),
        (lambda data: longtail.criterion("focal", COUNTS, gama=1), "gamma"),
        (lambda data: longtail.criterion("ce", COUNTS)(torch.ones(2, 5), torch.ones(2)), "4 classes"),
        (lambda data: longtail.criterion("influence-balanced", [1])(torch.ones(2, 1), torch.ones(2)), "features"),
        (lambda data: longtail.ClassAwareSampler([0, 0, 1], "progressive"), "Give epochs="),
        (lambda data: longtail.ClassAwareSampler([0, 1], rank=1), "both rank and world_size"),
        (lambda data: longtail.ClassAwareSampler([0]).load_state_dict({"seed": 1}), "seed=1"),
        (lambda data: list(longtail.data_loader(data, 512)), "more than the 65 images"),
        (lambda data: list(longtail.data_loader(data, 8, rank=0, world_size=3)), "3 must divide it"),
        (lambda data: longtail.data_loader(data, 8, "class-balanced", split="val"), "apply to the train split"),
        (lambda data: longtail.data_loader(data, augment={"miror": False}), "mirror"),
    ],
)
def test_a_mistake_is_named(mistake, words, tiny_set):
    with pytest.raises(longtail.UserError, match=words):
        mistake(tiny_set)
