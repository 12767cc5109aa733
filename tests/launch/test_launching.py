import os
import re
import signal
import subprocess
import sys

import pytest
from accelerate.commands.launch import launch_command, launch_command_parser

from longtail.launch.local import _process_restored, configuration
from tests.helpers import ACCELERATE, LONGTAIL, SMALL, need_extra, results, run_process, wait_for

pytestmark = pytest.mark.processes


def accelerate_launch(*words):
    """`accelerate launch`, with the launcher in this process, which saves importing torch once more."""
    with _process_restored():
        launch_command(launch_command_parser().parse_args([str(word) for word in words]))


def test_help_does_not_import_torch():
    answer = run_process(sys.executable, "-X", "importtime", *LONGTAIL[1:], "--help")
    assert "shard" in answer.stdout
    assert not re.search(r"\| +torch$", answer.stderr, re.MULTILINE)


def test_real_photos_through_accelerate_launch_on_two_processes(cli, real_data, tmp_path):
    cli("shard", real_data("flowers_lt.tar"), "--out", tmp_path / "set")
    flags = ["--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]
    words = ["drs", "--data", tmp_path / "set", "--out", tmp_path / "run", *SMALL, "epochs=1", "batch_size=32"]
    accelerate_launch(*flags, "-m", "longtail.trainer", *words)
    found = results(tmp_path / "run")
    assert (found["world_size"], sum(row["support"] for row in found["per_class"])) == (2, 200)


def test_processes_that_never_joined_are_refused(tiny_set, tmp_path):
    words = ["ce", "--data", tiny_set, "--out", tmp_path / "run", *SMALL]
    answer = run_process(*ACCELERATE, "--cpu", "--num_processes", "2", "-m", "longtail.trainer", *words)
    assert "in a group of 1" in answer.stderr
    assert not (tmp_path / "run").exists()


def test_a_shipped_deepspeed_configuration(tiny_set, tmp_path):
    need_extra("deepspeed")
    flags = ["--config_file", configuration("deepspeed-zero2"), "--num_processes", "2", "--main_process_port", "29617"]
    words = ["dive", "--data", tiny_set, "--out", tmp_path, *SMALL, "epochs=1", "precision=bf16"]
    accelerate_launch(*flags, "-m", "longtail.trainer", *words)
    assert [results(tmp_path)[key] for key in ("backend", "world_size", "precision")] == ["deepspeed-zero2", 2, "bf16"]


@pytest.mark.parametrize(("processes", "how"), [(1, signal.SIGTERM), (2, signal.SIGINT), (2, signal.SIGKILL)])
def test_a_signal_to_the_whole_group_leaves_a_checkpoint(photo_set, tmp_path, processes, how):
    words = ["ce", "--data", photo_set, "--out", tmp_path, "--processes", processes, *SMALL, "epochs=9999", "workers=2"]
    run = subprocess.Popen(
        [*LONGTAIL, "train", *map(str, words)], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        wait_for(lambda: (tmp_path / "train.log").exists() and "train 1/" in (tmp_path / "train.log").read_text())
        os.killpg(run.pid, how)  # SIGKILL reaches the launcher only: its ranks have sessions of their own
        _, log = run.communicate(timeout=100)
    finally:
        (tmp_path / "STOP").touch()
    assert "Saved train at step" in log
    assert "Traceback" not in log
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


def test_a_comparison_goes_on_after_one_process_fails(cli, tiny_set, tmp_path):
    (tmp_path / "faulty.py").write_text(
        "import os\n"
        "from longtail.trainer.objective.softmax_losses import CrossEntropy\n"
        "class Faulty(CrossEntropy):\n"
        "    def per_sample(self, *given):\n"
        "        assert os.environ['RANK'] == '0', 'only here'\n"
        "        return super().per_sample(*given)\n"
    )
    (tmp_path / "faulty.yaml").write_text("extends: ce\nstages.train.loss: faulty.py:Faulty")
    words = [tmp_path / "faulty.yaml", "ce", "--data", tiny_set, "--out", tmp_path / "all", *SMALL, "epochs=1"]
    answer = cli("compare", *words, "--processes", "2", fails="1 of the 2 runs failed")
    assert "faulty failed: AssertionError: only here" in answer.out
    assert results(tmp_path / "all" / "ce-seed0")["world_size"] == 2


def test_the_demo(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answer = cli("demo")
    runs = {
        name: results(tmp_path / "longtail-demo" / "runs" / f"{name}-seed0") for name in ("ce", "drs", "dive", "sprint")
    }
    assert all(found["world_size"] == 2 for found in runs.values())
    assert runs["ce"]["tail"] < min(runs["drs"]["tail"], runs["dive"]["tail"])
    assert (tmp_path / answer.out.split()[-1]).is_file()
