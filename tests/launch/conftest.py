import os
import shutil
from contextlib import contextmanager

import pytest

from tests.launch.slurm_cluster import slurm_cluster


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def login_node(slurm, tmp_path, monkeypatch):
    """Lets this process, which has torch already, submit. Only SLURM's commands enter the cluster's network."""
    for name in ("sbatch", "scancel", "sinfo", "squeue"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {" ".join(slurm.enter)} {shutil.which(name)} "$@"\n')
        (tmp_path / name).chmod(0o755)

    @contextmanager
    def logged_in():
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            for name, value in (slurm.environment | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).items():
                patch.setenv(name, value)
            yield

    return logged_in
