import pytest

from longtail import shard
from tests.helpers import train
from tests.samples import ANIMALS, write_csv


@pytest.fixture(scope="session")
def photo_run(photo_set, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        return train("ce", photo_set, tmp_path_factory.mktemp("run"), "epochs=4")


@pytest.fixture(scope="session")
def photos(photo_set):
    return sorted((photo_set.parent / "source" / "test").glob("*/*"))


@pytest.fixture(scope="session")
def ranked_run(photo_set, tmp_path_factory):
    """A run on a set that has a taxonomy."""
    folder = tmp_path_factory.mktemp("ranked")
    ranked = shard(photo_set, taxonomy=write_csv(folder / "ranks.csv", ANIMALS), out=folder / "set")
    return train("ce", ranked.folder, folder / "run", "epochs=4")
