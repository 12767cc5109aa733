"""A hang is named and ends the run. Slow work that is expected is no hang."""

import os
import threading

import pytest
import torch

import longtail
from longtail.trainer.distributed.group import ProcessGroup
from tests.group import finish, start_group
from tests.helpers import job, wait_for

LIMIT = "hang_minutes=0.1"
FAULTY = """
import os, signal, time
import longtail
from longtail.trainer.objective.softmax_losses import CrossEntropy

class Faulty(CrossEntropy):
    rank: int
    fault: str

    def per_sample(self, *given):
        if int(os.environ.get("RANK", 0)) == self.rank:
            os.kill(os.getpid(), signal.SIGSTOP) if self.fault == "frozen" else time.sleep(600)
        return super().per_sample(*given)

class Slow(longtail.Callback):
    def after_epoch(self, context, record):
        time.sleep(9 * context.is_main)
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    return tmp_path / "faulty.py"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("size", "rank", "fault", "verdict"),
    [
        (2, 1, "frozen", "does not answer, and was last seen at"),
        (2, 0, "frozen", "does not answer, or the network has failed"),  # Rank 0 hosts the store here.
        (2, 1, "stuck", "is stuck at"),
        (1, 0, "stuck", "is stuck at"),
    ],
)
def test_the_rank_that_hangs_is_named_and_the_run_ends(code, tiny_set, tmp_path, size, rank, fault, verdict):
    faulty = job("ce", tiny_set, LIMIT, f"stages.0.loss={{name: '{code}:Faulty', rank: {rank}, fault: {fault}}}")
    members = start_group([(faulty, tmp_path / "run")], size, tmp_path / "log")
    try:
        witness = members[rank - 1]
        wait_for(lambda: witness.exitcode is not None)
    finally:
        for member in members:
            member.kill()
    log = (tmp_path / "run" / "train.log").read_text()
    assert witness.exitcode == 1
    assert f"Rank {rank} on {os.uname().nodename} {verdict}" in log
    assert f"Rank {1 - rank} on" not in log
    assert fault == "frozen" or "in per_sample" in log


@pytest.mark.processes
def test_long_work_on_rank_0_is_reported_but_is_no_hang(code, tiny_set, tmp_path):
    log = finish([(job("ce", tiny_set, LIMIT, "epochs=1", f"stages.0.callback={code}:Slow"), tmp_path / "run")], 2)
    assert "no progress" not in log
    assert "still waiting" in log and "in after_epoch" in log


def test_a_callers_own_process_gets_a_warning_and_goes_on():
    said = []
    with ProcessGroup().watched(0.005, said.append, owns_process=False):
        wait_for(lambda: said)
    assert said[0].startswith("warning: The run has made no progress")


def test_work_on_the_main_rank_and_compiling_are_no_hangs():
    group, said = ProcessGroup(), []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, inputs: wait_for(lambda: said) or graph)
    for work in (lambda: group.on_main(lambda: wait_for(lambda: said)), lambda: compiled(torch.ones(1))):
        with group.watched(0.02, said.append, owns_process=False):
            work()
        assert "still waiting" in said.pop()


def test_a_run_leaves_no_thread_behind(tiny_set, tmp_path, no_reports):
    before = threading.enumerate()
    longtail.train("ce", *job("ce", tiny_set, "epochs=1").overrides, data=tiny_set, out=tmp_path)
    assert set(threading.enumerate()) <= set(before)
