import os
import re
import subprocess
import sys
import time

import pytest

from longtail.data_prep.storage.cache_dir import copies
from longtail.launch.slurm import arrays, script
from longtail.launch.slurm.resources import Resources
from tests.group import finish
from tests.helpers import LONGTAIL, SMALL, assert_same_weights, contents, job, results, wait_for

pytestmark = pytest.mark.processes

STAND_IN = """
import os, sys, time
from longtail.common.errors import UserError
from longtail.launch.signals import as_member

with as_member() as stop:
    print("started", flush=True)
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), 9)
    if sys.argv[1] == "refusal":
        raise UserError("refused")
    while not stop.pending(look_for_files=True):
        time.sleep(0.1)
"""


def submit_words(data, out, nodes, *words):
    return ["submit", *words, "--data", data, "--out", out, "--nodes", nodes, "--gpus-per-node", "0", *SMALL]


@pytest.fixture
def submit(login_node, cli):
    def submit_it(*words):
        with login_node():
            return cli(*submit_words(*words)).out.split()[2]

    return submit_it


def log(run):
    return (run / "slurm.log").read_text() if (run / "slurm.log").exists() else ""


def wait_for_epochs(run, start=1):
    wait_for(lambda: re.search(rf"start {start},.*images/s", log(run), re.DOTALL))


def test_a_two_node_job_is_signalled_saves_requeues_and_ends_the_same(slurm, submit, tiny_set, tmp_path):
    run = tmp_path / """it's a "run" $(touch escaped) 100%j"""
    setup = f"--setup=echo set up; export SLURM_CONF={slurm.folder}/slurm.conf SLURM_TMPDIR={tmp_path}"
    job_id = submit(tiny_set, run, 2, "drw", "epochs=30", setup, "--sbatch=--export=NONE")
    wait_for_epochs(run)
    (scratch,) = tmp_path.glob("longtail-*")
    assert copies(scratch)
    slurm.run("scancel", "--batch", "--signal=USR1", job_id)
    ended = slurm.wait_until_over(job_id)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), log(run)
    assert re.search(r"set up.*Copying.*Saved (\w+ at step \d+).*Requeueing.*Resuming \1", log(run), re.DOTALL)
    assert log(run).count("Copying") == 1
    assert not list(scratch.iterdir())
    assert results(run)["world_size"] == 2
    assert not list(tmp_path.rglob("escaped"))
    finish([(job("drw", tiny_set, "epochs=30"), tmp_path / "unbroken")], 2)
    assert_same_weights(tmp_path / "unbroken", run)


def test_pre_emption_requeues_but_scancel_and_stop_do_not(slurm, submit, tiny_set, tmp_path):
    run = tmp_path / "run"
    job_id = submit(tiny_set, run, 1, "ce", "epochs=9999")
    wait_for_epochs(run)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    wait_for_epochs(run, start=2)
    assert re.search(r"Saved (train at step \d+).*Resuming \1", log(run), re.DOTALL)
    slurm.run("scancel", job_id)
    ended = slurm.wait_until_over(job_id)
    assert (ended["JobState"], ended["Restarts"], log(run).count("Saved")) == ("CANCELLED", "1", 2)

    (run / "slurm.log").unlink()
    job_id = slurm.run("sbatch", "--parsable", "job.sbatch", cwd=run).strip()
    wait_for_epochs(run)
    (run / "STOP").touch()
    ended = slurm.wait_until_over(job_id)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "0")


def test_a_job_that_loses_a_process_on_one_node_requeues(slurm, submit, tiny_set, tmp_path):
    (tmp_path / "fatal.py").write_text(
        "import os\n"
        "from longtail.trainer.objective.softmax_losses import CrossEntropy\n"
        "class Fatal(CrossEntropy):\n"
        "    def per_sample(self, *given):\n"
        "        if os.environ['RANK'] == '1':\n"
        "            os.kill(os.getpid(), 9)\n"
        "        return super().per_sample(*given)\n"
    )
    job_id = submit(tiny_set, tmp_path / "run", 2, "ce", "stages.0.loss=fatal.py:Fatal")
    wait_for(lambda: (job := slurm.job(job_id))["Restarts"] == "1" or job["JobState"] == "FAILED")
    slurm.run("scancel", job_id, check=False)
    assert slurm.wait_until_over(job_id)["Restarts"] == "1", log(tmp_path / "run")
    assert "with preset cifar" in log(tmp_path / "run")


def test_a_frozen_rank_is_named_and_the_job_requeues_and_ends_the_same(slurm, submit, tiny_set, tmp_path):
    (tmp_path / "freeze.py").write_text(
        "import os, signal, longtail\n"
        "class Freeze(longtail.Callback):\n"
        "    def before_step(self, context):\n"
        "        is_first_start = 'SLURM_JOB_ID' in os.environ and 'SLURM_RESTART_COUNT' not in os.environ\n"
        "        if is_first_start and not context.is_main and context.position.epoch == 2:\n"
        "            os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    run = tmp_path / "run"
    settings = ("epochs=3", "checkpoint_steps=3", "hang_minutes=0.25", f"stages.0.callback={tmp_path}/freeze.py:Freeze")
    ended = slurm.wait_until_over(submit(tiny_set, run, 2, "ce", *settings))
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1"), log(run)
    named = rf"Rank 1 on {os.uname().nodename} does not answer"
    assert re.search(rf"{named}.*Requeueing.*Resuming train at step 6", log(run), re.DOTALL)
    finish([(job("ce", tiny_set, *settings), tmp_path / "unbroken")], 2)
    assert_same_weights(tmp_path / "unbroken", run)


def test_the_tasks_of_a_users_own_srun_join_as_one_run(slurm, tiny_set, tmp_path):
    words = (*LONGTAIL, "train", "ce", "--data", tiny_set, *SMALL, "epochs=1")
    printed = slurm.run("srun", "--nodes=2", "--label", *words, "--out", tmp_path / "run")
    assert (results(tmp_path / "run")["backend"], results(tmp_path / "run")["world_size"]) == ("ddp", 2)
    assert {line[:2] for line in printed.splitlines()} == {"0:"}
    slurm.run(
        "srun",
        "--nodes=2",
        "--error=log",
        "sh",
        "-c",
        '"$@" --out=$SLURM_PROCID',
        "sh",
        *words,
        cwd=tmp_path,
        check=False,
    )
    assert "add --processes 1" in (tmp_path / "log").read_text()


@pytest.fixture
def submit_stand_in(slurm, tmp_path, monkeypatch):
    """Submits our script around a program that starts at once, since it does not import torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "MAX_FAILURES", 1)
    (tmp_path / "stand_in.py").write_text(STAND_IN)

    def submit_it(ending, *sbatch, **options):
        resources = Resources(gpus_per_node=0, time="10", sbatch=sbatch, stage=False, **options)
        (tmp_path / "job.sbatch").write_text(script.batch_script(resources, "stand_in", [ending], tmp_path, "done"))
        return slurm.run("sbatch", "--parsable", "job.sbatch", cwd=tmp_path).strip()

    return submit_it


@pytest.mark.parametrize(("ending", "restarts"), [("killed", "1"), ("refusal", "0")])
def test_only_a_lost_process_requeues_and_only_a_few_times(slurm, submit_stand_in, tmp_path, ending, restarts):
    ended = slurm.wait_until_over(submit_stand_in(ending))
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", restarts)
    assert not [*tmp_path.glob(".retry*"), *tmp_path.glob(".failures*")]


def test_srun_options_and_a_wrapper_reach_the_command(slurm, submit_stand_in, tmp_path):
    wrapper = """sh -c 'echo "$0"; exec "$@"' "wrapped $(touch escaped)" """
    slurm.wait_until_over(submit_stand_in("refusal", srun=["--label"], wrap=wrapper))
    assert "0: wrapped $(touch escaped)\n0: started" in log(tmp_path)
    assert not (tmp_path / "escaped").exists()


def test_max_requeues_also_counts_the_requeues_that_slurm_makes(slurm, submit_stand_in, tmp_path):
    job_id = submit_stand_in("stopped", max_requeues=1)
    for start in (1, 2):
        wait_for(lambda start=start: log(tmp_path).count("started") == start)
        slurm.run("scontrol", "requeue", job_id)
    assert slurm.wait_until_over(job_id)["JobState"] == "FAILED"
    assert log(tmp_path).count("started") == 2
    assert "has used its 1 requeues" in log(tmp_path)


def test_a_job_whose_node_goes_down_starts_again_on_another(slurm, submit_stand_in, tmp_path):
    job_id = submit_stand_in("stopped")
    wait_for(lambda: "started" in log(tmp_path))
    node = slurm.job(job_id)["BatchHost"]
    slurm.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    try:
        wait_for(lambda: log(tmp_path).count("started") == 2)
        assert slurm.job(job_id)["BatchHost"] != node
    finally:
        slurm.run("scancel", job_id)
        slurm.run("scontrol", "update", f"nodename={node}", "state=resume")
    assert slurm.wait_until_over(job_id)["Restarts"] == "1"
    wait_for(lambda: slurm.run("sinfo", "-h", "-p", "cheap", "-t", "idle", "-o", "%D").strip() == "2")


def test_the_last_element_of_an_array_requeues_alone(slurm, submit_stand_in, tmp_path):
    array = submit_stand_in("stopped", "--array=0-1")
    wait_for(lambda: log(tmp_path).count("started") == 2)
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_1")
    wait_for(lambda: slurm.job(f"{array}_1")["Restarts"] == "1")
    sibling = slurm.job(f"{array}_0")
    slurm.run("scancel", array)
    slurm.wait_until_over(array)
    assert (sibling["JobState"], sibling["Restarts"]) == ("RUNNING", "0")


PART = """
import os, sys, time
part, restart = sys.argv[-1], os.environ.get("SLURM_RESTART_COUNT")
print("started", part, flush=True)
if sys.argv[1] == "refusal":
    sys.exit(1)
if part == "--part=0/2" and not restart:
    os.kill(os.getpid(), 9)
if part == "--part=1/2" and not restart:
    time.sleep(300)
with open("done", "a") as file:
    print(part, file=file)
"""


@pytest.mark.parametrize("ending", ["join", "refusal"])
def test_parts_outlast_a_kill_and_the_time_limit_and_only_then_are_joined(
    slurm, login_node, tmp_path, monkeypatch, capsys, ending
):
    (tmp_path / "part.py").write_text(PART)
    monkeypatch.setattr(arrays, "COMMAND_LINE", "part")
    logs = tmp_path / "100%a logs"
    with login_node():
        arrays.submit_command([ending], 2, logs, Resources(gpus_per_node=0, time="10", stage=False), dry_run=False)
    join, array = re.findall(r"\d+", capsys.readouterr().out)[:2]
    if ending == "refusal":
        assert slurm.wait_until_over(join)["JobState"] == "CANCELLED"
        assert not (logs / "slurm.log").exists()
        slurm.wait_until_over(array)
        return
    wait_for(lambda: (logs / "part-1.log").exists() and "started" in (logs / "part-1.log").read_text())
    slurm.run("scancel", "--batch", "--signal=USR1", f"{array}_1")
    assert slurm.wait_until_over(join)["JobState"] == "COMPLETED"
    *parts, last = (tmp_path / "done").read_text().split()
    assert (sorted(parts), last) == (["--part=0/2", "--part=1/2"], "join")


def test_a_stop_file_made_while_the_job_waits_in_line_is_obeyed(slurm, submit_stand_in, tmp_path):
    job_id = submit_stand_in("refusal", "--hold")
    (tmp_path / "STOP").touch()
    os.utime(tmp_path / "STOP", (time.time() + 2,) * 2)  # SLURM counts whole seconds
    slurm.run("scontrol", "release", job_id)
    assert slurm.wait_until_over(job_id)["JobState"] == "COMPLETED"
    assert "started" not in log(tmp_path)


def test_a_comparison_with_a_set_behind_a_signed_url_as_an_array(slurm, tiny_set, photo_set, tmp_path):
    out, asked, cache = tmp_path / "all", tmp_path / "requests.log", f"--cache={tmp_path}/cache"
    serve = [*slurm.enter, sys.executable, "-u", "-m", "http.server", "--bind=127.0.0.1", f"--directory={tiny_set}"]
    with asked.open("w") as file, subprocess.Popen([*serve, "8000"], stdout=file, stderr=file) as server:
        try:
            wait_for(asked.read_text)
            words = submit_words("http://127.0.0.1:8000?sig=hush", out, 1, "compare", "ce", "drw", "epochs=2", cache)
            job_id = slurm.run(*LONGTAIL, *words, f"--data={photo_set}", cwd=tmp_path).split()[2]
            (kept,) = (slurm.folder / "longtail" / "urls").iterdir()
            assert kept.stat().st_mode & 0o777 == 0o600
            ended = slurm.wait_until_over(job_id)
        finally:
            server.kill()
    assert ended["JobState"] == "COMPLETED", log(out)
    assert re.search(r"\| drw \| [*.\d]+ \| [*.\d]+ \|", (out / "table.md").read_text())
    trained = [(out / name).read_text().count(" images/s ") for name in ("part-0.log", "part-1.log", "slurm.log")]
    assert trained == [3, 3, 0]
    assert "GET /train-000000.tar?sig=hush" in asked.read_text()
    assert not [name for name, content in contents(out).items() if b"sig=hush" in content]
    assert not kept.exists()
