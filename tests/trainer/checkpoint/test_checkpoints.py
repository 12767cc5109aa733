import stat

import pytest
import torch

from longtail.trainer.checkpoint.identity import read_identity
from longtail.trainer.checkpoint.manager import Checkpoint
from longtail.trainer.model.files import read_tensors, write_tensors
from longtail.trainer.model.migrations import migrated_draws
from tests.helpers import assert_same_weights, metrics, results, stopping_after, train

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("no_reports")]
# The frozen weights are the first stage's averaged ones, which only its checkpoint holds.
TUNING = ("epochs=1", "stages=[{name: all, optimizer: {ema: 0.5}}, {name: tune, freeze: all-but-norms}]")


@pytest.fixture(scope="module")
def unbroken(tiny_set, tmp_path_factory):
    return train("ce", tiny_set, tmp_path_factory.mktemp("unbroken"), *TUNING)


@pytest.fixture
def stopped(tiny_set, tmp_path):
    with stopping_after(8 + 3):
        return train("ce", tiny_set, tmp_path, *TUNING)


def test_frozen_weights_are_not_saved_again_within_a_stage(stopped, unbroken, tiny_set):
    within = stopped / "checkpoints" / "02-tune.000000003.safetensors"
    assert within.stat().st_size < (unbroken / "model.safetensors").stat().st_size / 10
    assert_same_weights(train("ce", tiny_set, stopped, *TUNING), unbroken)
    assert "Resuming tune at step 3" in (stopped / "train.log").read_text()


def test_the_draws_of_a_stage_and_its_epoch_are_all_that_a_checkpoint_counts(tiny_set, tmp_path):
    with stopping_after(2 * 8 + 3):
        run = train("ce", tiny_set, tmp_path, "epochs=50")
    draws = read_tensors(run / "checkpoints" / "01-train.000000019.safetensors")[0]["class_draws"]
    batch_size = read_identity(run).config().batch_size
    assert draws.sum(1).tolist() == [19 * batch_size, 3 * batch_size]


def test_an_old_checkpoints_draws_are_added_up():
    by_epoch = {"draws": torch.tensor([[5, 1], [4, 2], [2, 0], [0, 0]], dtype=torch.int32)}
    assert migrated_draws(by_epoch, 2).tolist() == [[11, 3], [2, 0]]
    assert migrated_draws(by_epoch, 4).tolist() == [[11, 3], [0, 0]]


def test_a_checkpoint_is_not_laid_over_other_frozen_weights(stopped, tiny_set):
    parent = stopped / "checkpoints" / "01-all.end.safetensors"
    retrained = Checkpoint.load(parent)
    retrained.hooks = {name: value * 1.01 for name, value in retrained.hooks.items()}
    retrained.save(parent)
    log = (train("ce", tiny_set, stopped, *TUNING) / "train.log").read_text()
    assert "falls back" in log
    assert "Resuming" not in log


def test_what_a_kill_left_half_written_is_removed(stopped, tiny_set):
    for name in (".tmpAb12Cd", "checkpoints/.tmpAb12Cd", "checkpoints/.02-tune.000000004.safetensors.unfinished"):
        (stopped / name).write_text("half")
    assert [file.name for file in train("ce", tiny_set, stopped, *TUNING).rglob(".*")] == [".lock"]


def test_results_add_up_the_epochs_cpu_time(unbroken):
    assert 0 < sum(epoch["cpu_seconds"] for epoch in metrics(unbroken)) <= results(unbroken)["cpu_seconds"]


def test_a_file_of_tensors_is_as_readable_as_any_other(tmp_path):
    weight = torch.rand(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    write_tensors(tmp_path / "tensors", tied := {"one": weight, "other": weight}, {})
    (tmp_path / "plain").touch()
    assert len({stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}) == 1
    torch.testing.assert_close(read_tensors(tmp_path / "tensors")[0], tied)
