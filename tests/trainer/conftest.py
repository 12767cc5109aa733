import pytest

from tests.helpers import train


@pytest.fixture(scope="session")
def photo_run(photo_set, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("longtail.trainer.workflow.write_results.write_report", lambda *arguments: None)
        return train("ce", photo_set, tmp_path_factory.mktemp("run"), "epochs=4")


@pytest.fixture(scope="session")
def photos(photo_set):
    return sorted((photo_set.parent / "source" / "test").glob("*/*"))
