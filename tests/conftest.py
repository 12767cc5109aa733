import os
import sys
import tarfile
from dataclasses import dataclass

# Before torch is imported: one thread and no GPU, so that runs can be compared bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("LONGTAIL_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import hypothesis
import pytest

from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.reading import read_source
from longtail.launch.cli import main
from tests import helpers, samples
from tests.browser import BROWSERS

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@dataclass
class Answer:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `longtail` in this process. It must succeed, or with `fails` give an error that holds that text."""

    def run(*words, fails=None):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["longtail", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        answer = Answer(stop.value.code or 0, *capsys.readouterr())
        if fails is None:
            assert answer.status == 0, answer.err
        else:
            assert answer.status != 0
            assert fails in answer.err
        return answer

    return run


@pytest.fixture
def no_reports(monkeypatch):
    """A report takes longer to draw than a test's run takes to train."""
    monkeypatch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Tests leave the user's cache of sets and features, and their key for group ids, alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="module")
def browser(request, tmp_path_factory):
    """Chromium, unless the module is marked with `in_each_browser`."""
    with BROWSERS[getattr(request, "param", "chromium")](tmp_path_factory.mktemp("browser")) as opened:
        yield opened


def _sharded(folder, **style):
    source, out = samples.class_folders(folder / "source", **style), folder / "set"
    build_set(read_source(str(source), None, out), out, ShardOptions())
    return out


@pytest.fixture(scope="session")
def tiny_set(tmp_path_factory):
    return _sharded(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def photo_set(tmp_path_factory):
    return _sharded(tmp_path_factory.mktemp("photos"), suffix="jpg", size=samples.photo_size)


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks an archive of real images from ../shared/data, which is not part of the project."""

    def unpack(name):
        archive = helpers.ROOT.parent / "shared" / "data" / name
        if not archive.exists():
            pytest.skip(f"needs the real data in ../shared/data/{name}")
        folder = tmp_path_factory.mktemp("real")
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
        return next(folder.iterdir())

    return unpack
