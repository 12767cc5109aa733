import json
import os
import sys

import pytest

from tests.helpers import ROOT, run_process


def test_gpu_check_in_its_small_cpu_mode(tiny_set, tmp_path):
    options = f"OPTIONS=--small --out {tmp_path / 'found.json'}"
    answer = run_process("make", "gpu-check", f"PYTHON={sys.executable}", f"DATA={tiny_set}", options, cwd=ROOT)
    assert answer.returncode == 0, answer.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert set(found["checks"].values()) == {None}
    assert all(found["cifar"][recipe]["seconds"] > 0 for recipe in ("ce", "ldam-drw"))
    assert found["resnet50"]["against_image_folder"] > 0


def test_on_cuda():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["LONGTAIL_TEST_GPUS"]}
    if not os.access("/dev/nvidiactl", os.R_OK):
        pytest.skip("needs a GPU")
    answer = run_process(sys.executable, "-m", "tests.cuda_checks", env=environment, cwd=ROOT)
    assert answer.returncode == 0, answer.stderr
