"""Training again in a folder that still holds an earlier model's results."""

import shutil

import pytest

from tests.helpers import results, train


def test_a_kill_between_a_retrained_model_and_its_results_leaves_no_stale_ones(tiny_set, tmp_path, monkeypatch):
    """The model and its checkpoints are lost, and the second training takes another path, as on other hardware."""
    run = train("ce", tiny_set, tmp_path, "epochs=1")
    (run / "model.safetensors").unlink()
    shutil.rmtree(run / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("longtail.trainer.train.write_results", None)
        train("ce", tiny_set, run, "epochs=1", "accumulate=2")
    assert (run / "model.safetensors").exists()
    assert results(train("ce", tiny_set, run, "epochs=1", "accumulate=2"))["batch_norm_batch"] == 4
