"""A submitted job keeps its recipe, shows in `status`, and prints a `submit` command if it diverges."""

import pytest

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.checkpoint.identity import read_identity
from longtail.trainer.compare.folder import planned_runs, read_study
from longtail.trainer.job import Job
from tests.helpers import SMALL, printed_command, results
from tests.launch.test_submitting import NODE, sinfo  # noqa: F401 (a fixture)


@pytest.fixture
def own_files(tmp_path):
    """A recipe that extends a file beside it, and a preset."""
    (tmp_path / "base.yaml").write_text("extends: crt\nstages.train.loss: focal\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nepochs: 2\n")
    (tmp_path / "preset.yaml").write_text("extends: cifar\noptimizer.momentum: 0.8\n")
    return [tmp_path / f"{name}.yaml" for name in ("base", "mine", "preset")]


@pytest.mark.processes
def test_a_job_ignores_later_edits_and_recovers_from_divergence(slurm, login_node, cli, own_files, tiny_set, tmp_path):
    (base, recipe, preset), run = own_files, tmp_path / "run"
    words = recipe, *SMALL, f"preset={preset}", "stages.1.lr=1e30", "--data", tiny_set, "--out", run
    with login_node():
        job_id = cli("submit", *words, "--gpus-per-node=0", "--no-stage", "--sbatch=--begin=now+1hour").out.split()[2]
        (waiting,) = longtail.status(run)
    assert (waiting["state"], waiting["slurm_job"], waiting["slurm_state"]) == ("queued", job_id, "PENDING")
    base.write_text("extends: drw\n")
    preset.unlink()
    slurm.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    assert slurm.wait_until_over(job_id)["JobState"] == "FAILED"

    command = printed_command((run / "slurm.log").read_text())
    assert {"submit", "--no-stage", "--sbatch=--begin=now+1hour"} <= set(command)
    with login_node():
        (failed,) = longtail.status(run)
        assert (failed["state"], failed["slurm_job"], failed["slurm_state"]) == ("failed", job_id, None)
        job_id = cli(*command).out.split()[2]
    slurm.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    assert slurm.wait_until_over(job_id)["JobState"] == "COMPLETED", (tmp_path / "run-fork/slurm.log").read_text()
    forked = read_identity(tmp_path / "run-fork")
    assert (forked.forked_from.file, forked.settings["optimizer"]["momentum"]) == ("01-train.end.safetensors", 0.8)
    assert forked.settings["stages"][0]["loss"]["name"] == "focal"
    assert results(tmp_path / "run-fork")["recipe"] == "mine"


@pytest.mark.usefixtures("sinfo")
@pytest.mark.parametrize("words", [["ce"], ["drw", "minutes=5"], ["bag-of-tricks", "--preset=inat2018", "epochs=3"]])
def test_a_frozen_recipe_resolves_as_its_files_did(cli, tiny_set, tmp_path, words):
    manifest, overrides = ShardSet(tiny_set).manifest, (*SMALL, *(word for word in words[1:] if word[0] != "-"))
    cli("submit", *words, *SMALL, "--data", tiny_set, "--out", tmp_path / "run", *NODE)
    frozen = Job(str(tmp_path / "run/submitted.yaml"), "", overrides=overrides).load_recipe(manifest)
    live = Job(words[0], "", "inat2018" if len(words) == 3 else None, overrides=overrides).load_recipe(manifest)
    assert frozen.settings() == live.settings()
    assert (frozen.time_limit and frozen.time_limit.minutes) == (live.time_limit and live.time_limit.minutes)


@pytest.mark.usefixtures("sinfo")
def test_a_submitted_comparison_ignores_later_edits(cli, own_files, tiny_set, tmp_path):
    (_, recipe, preset), out = own_files, tmp_path / "all"
    cli("submit", recipe, "ce", *SMALL, "--preset", preset, "--data", tiny_set, "--out", out, *NODE)
    for file in own_files:
        file.unlink()
    mine, plain = planned_runs(read_study(out), [ShardSet(tiny_set).manifest], out, 1)
    assert (mine.folder.name, mine.recipe.stages[0].loss.name) == ("mine-seed0", "focal")
    assert plain.recipe.config.optimizer.momentum == 0.8


@pytest.mark.usefixtures("sinfo")
def test_submit_gives_the_plan_and_says_when_gpus_would_idle(cli, tiny_set, tmp_path):
    words = "submit", "ce", *SMALL, "--data", tiny_set, "--out", tmp_path / "run", *NODE
    answer = cli(*words, "--dry-run")
    assert answer.out.startswith("#!/bin/bash")
    assert "4 images on each of 2 GPUs" in answer.err
    assert not (tmp_path / "run").exists()
    assert "2 GPUs will be little faster than 1" in cli(*words).err
    cli(*words, "--seeds=2", "--fork", tmp_path, fails="--fork continues one run")
