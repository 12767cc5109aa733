"""What other launchers ask for is obeyed or refused."""

import json
import os
import shutil
import sysconfig
from unittest import mock

import pytest
import yaml

from longtail.common.errors import UserError
from longtail.trainer.distributed import launchers
from tests.group import free_port
from tests.helpers import SMALL, need_extra, results, run_process, train

TASK = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "MASTER_ADDR": "127.0.0.1"}
TASK |= {"SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
# Hugging Face's templates leave these to the trainer.
TEMPLATE = {
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
}


def adopted(variables):
    with mock.patch.dict(os.environ, variables):
        launchers.adopt_launcher()
        return [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]


def test_which_of_sruns_tasks_become_ranks():
    assert adopted(TASK | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}) == ["5", "8", "1", "4"]
    assert adopted(TASK | {"CUDA_VISIBLE_DEVICES": "1"}) == ["5", "8", "0", "4"]
    assert adopted(TASK | {"SLURM_PTY_PORT": "4000"}) == adopted(TASK | {"SLURM_STEP_NUM_TASKS": "1"}) == [None] * 4
    assert adopted(TASK | {"RANK": "3"}) == ["3", None, None, None]


def test_the_first_node_of_a_list():
    lists = ["gpu[07-09,12],big1", "a,b[1-2]", "r[1-2]n[03,05]", "only"]
    assert list(map(launchers.first_node, lists)) == ["gpu07", "a", "r1n03", "only"]


def test_all_that_is_refused_comes_in_one_message(tmp_path, monkeypatch):
    file = TEMPLATE | {"optimizer": {}, "gradient_clipping": 1.0}
    file["zero_optimization"] = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "ds.json").write_text(json.dumps(file))
    asked = {"USE_DEEPSPEED": "true", "DEEPSPEED_CONFIG_FILE": tmp_path / "ds.json", "DYNAMO_BACKEND": "TVM"}
    for name, value in asked.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", str(value))
    with pytest.raises(UserError, match=r"(?s)tvm.*stage 3.*offloading.*clipping.*optimizer or scheduler"):
        launchers.check_launcher()
    (tmp_path / "ds.json").write_text(json.dumps(TEMPLATE))
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    launchers.check_launcher()
    assert launchers.launcher_overrides() == ["compile=true"]


@pytest.mark.parametrize(("asked", "given", "used"), [("4", (), 4), ("4", ("accumulate=2",), 2), ("auto", (), 1)])
def test_a_launchers_accumulation_is_obeyed(tiny_set, tmp_path, monkeypatch, no_reports, asked, given, used):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", asked)
    train("ce", tiny_set, tmp_path, "epochs=1", *given)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["accumulate"] == used


@pytest.mark.processes
def test_deepspeeds_launcher_with_a_file_that_says_auto(tiny_set, tmp_path):
    need_extra("deepspeed")
    (tmp_path / "ds.json").write_text(json.dumps(TEMPLATE | {"gradient_accumulation_steps": 2}))
    launcher = [shutil.which("deepspeed", path=sysconfig.get_path("scripts")), "--num_accelerators=2"]
    words = ["ce", "--data", tiny_set, "--out", tmp_path / "run", *SMALL, "epochs=1", "--deepspeed_config=ds.json"]
    answer = run_process(
        *launcher, f"--master_port={free_port()}", "--module", "longtail.trainer", *words, cwd=tmp_path
    )
    assert answer.returncode == 0, answer.stderr
    assert [results(tmp_path / "run")[key] for key in ("backend", "world_size")] == ["deepspeed-zero1", 2]
    assert "The launcher asks for accumulate=2." in answer.stderr
