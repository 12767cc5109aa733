"""Running out of memory gives one message, which names the next `accumulate` that the batch allows."""

import pytest
import torch

from longtail.trainer.engine.step import Updater
from tests.helpers import SMALL


def too_large(*arguments, **options):
    raise torch.OutOfMemoryError("Tried to allocate 9 GiB.")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["accumulate=2"], "with accumulate=4"),
        (["accumulate=4"], "use a smaller model"),  # Batch norm cannot take one image at a time.
        (["accumulate=4", "norm=group"], "with accumulate=8"),
        (["batch_size=9"], "with accumulate=3"),
    ],
)
def test_the_message_names_a_setting_that_works(cli, tiny_set, tmp_path, monkeypatch, settings, expected):
    monkeypatch.setattr(Updater, "update", too_large)
    words = ("train", "ce", "--data", tiny_set, "--out", tmp_path, *SMALL, "epochs=1", *settings)
    assert expected in cli(*words, fails="Tried to allocate 9 GiB").err.splitlines()[-1]
