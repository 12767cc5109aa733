import importlib.metadata
import json
import tomllib

import pytest
import timm
import torch

import longtail
from tests.helpers import ROOT, stopping_after, train


def test_the_version_is_the_projects(cli):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").out == f"longtail {declared}\n"
    assert longtail.__version__ == declared


@pytest.mark.usefixtures("no_reports")
def test_each_start_records_its_software_and_says_what_changed(tiny_set, tmp_path, monkeypatch):
    with stopping_after(1):
        train("ce", tiny_set, tmp_path, "epochs=1")
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == "timm" else version(name))
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    for _ in range(2):  # The second command finds the run finished, so it is no start.
        train("ce", tiny_set, tmp_path, "epochs=1")
    first, second = map(json.loads, (tmp_path / "starts.jsonl").read_text().splitlines())
    assert (first["versions"]["torch"], first["versions"]["timm"]) == (torch.__version__, timm.__version__)
    assert (second["versions"]["timm"], second["slurm_job"], list(second["devices"].values())) == ("99", "77", [1])
    assert f"since the last start: timm was {timm.__version__}." in (tmp_path / "train.log").read_text()
