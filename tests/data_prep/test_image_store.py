"""An image store closes the tars that it has opened."""

import sys

import psutil
import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from tests.helpers import run_process

# An attribute of `os` outlives the names of longtail's modules when Python exits.
KEPT_TO_THE_END = """
import os, sys, torch
from longtail.data_prep.dataset.shard_set import ShardSet
os.kept = ShardSet(sys.argv[1]).split("train")
os.kept.read(0)
"""


def test_a_store_that_is_dropped_closes_its_tars(tiny_set):
    def open_tars():
        return sum(file.path.endswith(".tar") for file in psutil.Process().open_files())

    store = ShardSet(tiny_set).split("train")
    store.read(0)
    while_open = open_tars()
    del store
    assert open_tars() < while_open


@pytest.mark.processes
def test_a_store_that_is_open_at_exit_prints_no_error(tiny_set):
    finished = run_process(sys.executable, "-c", KEPT_TO_THE_END, tiny_set)
    assert (finished.returncode, finished.stderr) == (0, "")
