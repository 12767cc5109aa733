"""Running out of memory advises `accumulate` only where that can help."""

import pytest
import torch

from tests.helpers import SMALL

FORWARD = torch.nn.Conv2d.forward


def too_large(*arguments, **options):
    raise torch.OutOfMemoryError("Tried to allocate 9 GiB.")


@pytest.fixture
def advice(cli, tiny_set, tmp_path):
    words = ("train", "ce", "--data", tiny_set, "--out", tmp_path, *SMALL, "epochs=1")
    return lambda *more: cli(*words, *more, fails="Tried to allocate 9 GiB").err.splitlines()[-1]


@pytest.mark.parametrize(
    ("is_training", "settings", "expected"),
    [
        (True, ["accumulate=2"], "with accumulate=4"),
        (True, ["accumulate=4"], "Use a smaller model"),  # batch norm cannot take one image at a time
        (True, ["accumulate=4", "norm=group"], "with accumulate=8"),
        (False, [], "outside the training steps"),  # evaluation's batch does not go below 32
        (False, ["batch_size=40"], "with accumulate=2"),
    ],
)
def test_in_the_network(advice, monkeypatch, is_training, settings, expected):
    def forward(module, images):
        is_met = torch.is_grad_enabled() == is_training and len(images) > 1
        return too_large() if is_met else FORWARD(module, images)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", forward)
    assert expected in advice(*settings)


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("longtail.trainer.checkpoint.manager.write_tensors", "outside the training steps"),
        ("longtail.trainer.evaluation.evaluator.Evaluator.predictions", "outside the training steps"),
        ("torch.optim.SGD._init_group", "--zero 1"),
        ("longtail.data_prep.dataset.shard_set.ImageStore.read_many", "while loading images"),
    ],
)
def test_elsewhere(advice, monkeypatch, place, expected):
    monkeypatch.setattr(place, too_large)
    found = advice("checkpoint_steps=1")
    assert expected in found and "accumulate" not in found
