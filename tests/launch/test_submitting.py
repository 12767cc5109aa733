"""What `submit` does before SLURM has the job. Scripts stand in for sbatch and sinfo."""

import os
import re

import pytest
import timm
from safetensors.torch import save_file

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.storage.staging import SCRATCH_VARIABLE
from longtail.launch.slurm import sizing
from longtail.launch.slurm.nodes import cpus_beside_each_gpu, with_memory
from longtail.launch.slurm.resources import Resources
from longtail.launch.slurm.scaling import scaled_to_gpus
from longtail.launch.slurm.script import batch_script, limit_seconds
from longtail.trainer.distributed.devices import GPUS_VARIABLE
from longtail.trainer.job import Job
from tests.data_prep.set_server import serving
from tests.helpers import SMALL, contents, job, run_process, train

NODE = ("--nodes", "1", "--gpus-per-node", "2")


@pytest.fixture
def sinfo(tmp_path, monkeypatch):
    """The file whose text sinfo prints."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "nodes").touch()
    for name, line in {"sbatch": "echo 7", "sinfo": f"cat {folder}/nodes"}.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return folder / "nodes"


def test_a_comparison_fetches_each_models_weights_once(cli, sinfo, tiny_set, tmp_path, monkeypatch):
    fetched, file = [], tmp_path / "model.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), file)
    monkeypatch.setattr("longtail.trainer.model.weights.fetch_weights", lambda model: fetched.append(model) or file)
    words = ("ce", "drw", "model=timm/test_resnet.r160_in1k", "pretrained=true", "batch_size=8", "image_size=32")
    cli("submit", *words, "--data", tiny_set, "--out", tmp_path / "all", *NODE, "--cpus-per-node=2")
    assert fetched == ["timm/test_resnet.r160_in1k"]


@pytest.mark.parametrize(("words", "array"), [(["compare"], "0-3"), (["--parallel=3"], "0-2"), ([], None)])
def test_an_array_has_a_job_for_runs_with_common_epochs(cli, sinfo, tiny_set, tmp_path, words, array):
    table = ("ce", "drw", "focal", "--seeds=2", *SMALL, "--data", tiny_set, "--out", tmp_path / "all")
    printed = cli("submit", *words, *table, "--gpus-per-node=0", "--dry-run").out
    assert [line for line in printed.splitlines() if "--array" in line] == [f"#SBATCH --array={array}"] * bool(array)


def test_a_signed_url_is_kept_outside_the_run_for_its_owner(cli, sinfo, tiny_set, tmp_path):
    with serving(tiny_set) as server:
        server.query = "sig=hush"
        url = server.url.replace("//", "//me:hush@") + "?sig=hush"
        words = ("submit", "ce", *SMALL, "--data", url, "--out", tmp_path / "run", *NODE)
        answers = [cli(*words, "--dry-run"), cli(*words)]
    assert "hush" not in f"{answers} {contents(tmp_path / 'run')}"
    (kept,) = (tmp_path / "state" / "longtail" / "urls").iterdir()
    assert (kept.read_text(), kept.stat().st_mode & 0o777) == (url, 0o600)
    assert f"--data={server.url} " in (tmp_path / "run" / "job.sbatch").read_text()


def test_a_refused_job_leaves_the_folder_free(cli, sinfo, tiny_set, tmp_path):
    words = ("submit", "ce", *SMALL, "--data", tiny_set, "--out", tmp_path / "run", *NODE)
    (sinfo.parent / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
    cli(*words, fails="invalid partition")
    (sinfo.parent / "sbatch").write_text("#!/bin/sh\necho 7\n")
    assert "Submitted job 7" in cli(*words, "epochs=3").out


def test_a_finished_run_is_submitted_only_for_other_scores(cli, sinfo, tiny_set, tmp_path, no_reports):
    run = train("ce", tiny_set, tmp_path / "run", "epochs=1")
    words = ("submit", "ce", *SMALL, "epochs=1", "--data", tiny_set, "--out", run, *NODE)
    assert "Submitted" not in cli(*words).out
    assert "Submitted" in cli(*words, "--split", "val").out
    is_done = re.search(r"^out=.*?^is_done.*?$", (run / "job.sbatch").read_text(), re.DOTALL | re.MULTILINE)[0]
    assert run_process("bash", "-c", f"{is_done}; is_done").returncode == 1
    os.utime(run / "job.sbatch", (0, 0))
    assert run_process("bash", "-c", f"{is_done}; is_done").returncode == 0


def test_cpus_follow_the_stored_size_and_the_model(photo_set):
    manifest = ShardSet(photo_set).manifest

    def cpus(image_bytes, *overrides):
        return sizing.cpus_per_gpu(job("ce", photo_set, *overrides).load_recipe(manifest).config, image_bytes)

    resnet50 = ("model=resnet50", "image_size=224")
    assert (cpus(260_000, *resnet50), cpus(42_000, *resnet50)) == (13, 5)
    assert (cpus(3000), cpus(260_000), cpus(260_000, "workers=3")) == (4, 18, 5)


@pytest.mark.parametrize(
    ("nodes", "partition", "share"),
    [
        ("gpu* 64 1 gpu:a100:4(S:0-1)\ngpu* 96 1 gpu:8\nold 8 1 gpu:4", None, 12),
        ("cpu* 128 1 (null)\ngpu 40+ 1+ gpu:v100:2(S:0,1),gpu:t4:2,mps:400", None, 10),
        ("gpu* 64 1 gpu:4\nold 8 1 gpu:4\nold 1 1 gpu:1", "gpu,old", 2),
        ("cpu* 128 1 (null)", None, None),
    ],
)
def test_a_gpus_share_of_the_nodes_cpus(sinfo, nodes, partition, share):
    sinfo.write_text(nodes + "\n")
    assert cpus_beside_each_gpu(Resources(gpus_per_node=2, time="60", partition=partition)) == share


@pytest.mark.parametrize(
    ("nodes", "options", "memory"),
    [
        ("", {}, "48G"),
        ("gpu* 64 1024000 gpu:4", {}, "48G"),
        ("gpu* 64 102400 gpu:8", {}, "22G"),  # Two of eight GPUs come with a quarter of the node's 100 GB.
        ("gpu* 64 102400 gpu:t4:8\ngpu* 64 102400 gpu:a100:4", {"gpu_type": "a100"}, "45G"),
        ("cpu* 8 10240 (null)", {"gpus_per_node": 0}, "9G"),
        ("gpu* 64 1 gpu:4", {}, None),
        ("", {"memory": "7G"}, "7G"),
        ("", {"memory": "default"}, None),
        ("", {"sbatch": ["#SBATCH --mem-per-cpu=2G"]}, None),
    ],
)
def test_the_default_memory_is_one_that_the_nodes_can_grant(sinfo, nodes, options, memory):
    sinfo.write_text(nodes + "\n")
    assert with_memory(Resources(**{"gpus_per_node": 2, "cpus_per_node": 8} | options)).memory == memory


def test_the_options_that_admins_ask_for(cli, sinfo, tiny_set, tmp_path):
    words = ("submit", "ce", *SMALL, "--data", tiny_set, "--out", tmp_path / "run", *NODE, "--dry-run")
    script = cli(*words, "--gpu-type=a100", "--max-requeues=0").out
    for line in ("gres=gpu:a100:2", "mem=48G", "no-requeue"):
        assert f"#SBATCH --{line}\n" in script
    cli(*words, "--gpu-type=a100", "--gpus-per-node=0", fails="--gpu-type needs")
    cli(*words, "--srun=--cpu-bind none", fails="one option at a time")
    cli(*words, "--wrap=apptainer exec 'image", fails="No closing quotation")


def test_at_once_limits_the_array_and_leaves_one_job_to_join_it(cli, sinfo, tiny_set, tmp_path):
    shard = ("shard", "photos", "--parts=3")
    compare = ("compare", "ce", "--seeds=3", *SMALL, "--data", tiny_set, "--gpus-per-node=0")
    for command in (shard, compare):
        words = ("submit", *command, "--out", tmp_path / "out", "--dry-run")
        assert re.findall(r"--array=.*", cli(*words, "--at-once=2").out) == ["--array=0-2%2"]
        cli(*words, "--sbatch=--array=0-2%2", fails="use --at-once")


def test_no_more_cpus_are_asked_for_than_the_nodes_have(cli, sinfo, tiny_set, tmp_path):
    sinfo.write_text("gpu* 12 1 gpu:4\n")
    words = ("submit", "ce", *SMALL, "--data", tiny_set, "--out", tmp_path / "run", *NODE, "--dry-run")
    asked = [re.search(r"cpus-per-task=(\d+)", cli(*words, *more).out)[1] for more in ((), ("--cpus-per-node=9",))]
    assert asked == ["6", "9"]


@pytest.mark.parametrize(
    ("words", "images", "gpus", "added"),
    [
        ("finetune", 30_000_000, 64, "batch_size=2048 lr=0.012"),
        ("finetune lr=0.001", 30_000_000, 64, "batch_size=2048"),
        ("finetune", 30_000_000, 8, "batch_size=256 lr=0.0085"),
        ("finetune", 120_000, 64, "batch_size=1024 lr=0.012"),
        ("finetune", 3000, 64, "batch_size=512 lr=0.012"),
        ("finetune", 3000, 8, ""),
        ("finetune batch_size=64", 30_000_000, 64, ""),
        ("ce preset=photos", 30_000_000, 8, "batch_size=256 lr=0.2"),
        ("ce preset=imagenet-lt", 120_000, 64, ""),
        ("ce preset=imagenet-lt", 120_000, 6, "batch_size=528 lr=0.2"),
    ],
)
def test_a_shipped_batch_and_rate_grow_only_for_gpus_that_they_would_starve(
    photo_set, tmp_path, words, images, gpus, added
):
    manifest = ShardSet(photo_set).manifest
    manifest.splits["train"].counts = [images // 6] * 6
    recipe, *overrides = *words.split(), "model=resnet10", "pretrained=false", "network=plain"
    scaled = scaled_to_gpus(Job(recipe, "", overrides=tuple(overrides)), manifest, gpus, tmp_path)
    assert scaled.overrides == (*overrides, *added.split())


def test_a_run_keeps_the_batch_that_was_picked_for_it(cli, sinfo, tiny_set, tmp_path):
    words = ("submit", "ce", "preset=digits", "--data", tiny_set, "--out", tmp_path / "run", "--cpus=2", "--nodes=1")
    cli(*words, "--gpus-per-node=9", fails="65 training images are too few for 9 GPUs")
    for gpus in (5, 2):
        assert f"For {gpus} GPUs: batch_size=40 lr=" in cli(*words, f"--gpus-per-node={gpus}").err
        assert " batch_size=40 lr=" in (tmp_path / "run" / "job.sbatch").read_text()
    (own := tmp_path / "own.yaml").write_text("extends: ce\nbatch_size: 32\n")
    cli("submit", own, *words[2:], "--gpus-per-node=5", "--out", tmp_path / "other", fails="cannot be shared by 5")


def test_a_dry_run_checks_and_prints_but_writes_nothing(cli, sinfo, tiny_set, tmp_path):
    machines = ("--nodes", "2", "--gpus-per-node", "4")
    words = ("submit", "drw", "--data", tiny_set, "--out", tmp_path / "run", *machines, "--dry-run", *SMALL)
    options = ("partition=gpu", "account=lab", "qos=low", "mem=9G")
    script = cli(*words, *(f"--{option}" for option in options), "--sbatch=--constraint=a100").out
    for line in ("gres=gpu:4", "cpus-per-task=16", "constraint=a100", *options):
        assert f"#SBATCH --{line}\n" in script
    assert "--num_processes=8" in script
    assert f"export {GPUS_VARIABLE}=4\n" in script and "export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600\n" in script
    assert run_process("bash", "-n", input=script).returncode == 0
    cli(*words, "batch_size=12", fails="cannot be shared by 8")
    cli(*words, "--partition", "a\nrm x", fails="cannot be SLURM's --partition")
    cli(*words, "--time", "2h", fails="not a SLURM time")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kinds", "is_used"),
    [(["ext2/ext3", "xfs", "overlayfs"], True), (["tmpfs", "nfs", "fhgfs", "ceph", "smb2"], False)],
)
def test_the_set_is_copied_only_to_a_local_disk(tmp_path, kinds, is_used):
    script = batch_script(Resources(gpus_per_node=0, time="60"), "module", [], tmp_path, "done")
    choice = re.search(r"^scratch=.*?^esac$", script, re.DOTALL | re.MULTILINE)[0]
    for kind in kinds:
        answer = run_process("bash", "-c", f"stat() {{ echo {kind}; }}; {choice}; printenv {SCRATCH_VARIABLE}")
        assert bool(answer.stdout) == is_used, kind


def test_slurms_ways_to_write_a_time():
    written = ["90", "90:30", "1:30:00", "2-3", "2-3:10", "1-0:0:5"]
    assert list(map(limit_seconds, written)) == [5400, 5430, 5400, 183_600, 184_200, 86_405]


def test_a_command_in_parts_is_checked_and_keeps_its_urls_secret_out_of_the_scripts(cli, sinfo, tmp_path):
    url, out = "https://me:hush@127.0.0.1/old?sig=hush", tmp_path / "set"
    words = ("submit", "shard", url, "it's new", "--parts", 3, "--out", out, "--mem", "9G", "--short-side", 320)
    cli(*words, "--shortside", 1, fails="--short-side")
    cli(*words, "--part", "0/3", fails="gives each job its --part itself")
    assert "Submitted job 7 to run after the array 7" in cli(*words).out
    scripts = {name: text.decode() for name, text in contents(tmp_path / "set.slurm").items()}
    command = f"""shard https://127.0.0.1/old 'it'"'"'s new' --out {out} --short-side 320)"""
    assert all(command in text and "--mem=9G" in text and "hush" not in text for text in scripts.values())
    assert ["--array=0-2" in scripts[name] for name in ("parts.sbatch", "job.sbatch")] == [True, False]
    assert [file.read_text() for file in (tmp_path / "state" / "longtail" / "urls").iterdir()] == [url]


def test_a_submitted_limit_that_is_too_short_is_refused_and_can_be_corrected(cli, sinfo, tiny_set, tmp_path):
    words = ("ce", *SMALL, "--data", tiny_set, "--out", tmp_path / "run")
    cli("submit", *words, "minutes=0.01", "--gpus-per-node=0")
    cli("train", *words, "minutes=0.01", fails="minutes=0.01 is too short here")  # This is what the job runs.
    assert "Submitted" in cli("submit", *words, "minutes=30", "--gpus-per-node=0").out
    cli("submit", *words, "minutes=30", "seed=1", "--gpus-per-node=0", fails="seed: 0 there, 1 now")
