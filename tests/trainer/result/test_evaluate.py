import json

import pytest

from tests.helpers import results, train
from tests.samples import fill

HOSTILE = ["<b>x", "=1+1", "a_b%", "蘭", "[red]x"]


@pytest.fixture(scope="module")
def run(photo_set, tmp_path_factory):
    return train("ce", photo_set, tmp_path_factory.mktemp("run"), "epochs=4")


def test_eval_matches_classes_by_name(cli, run, photo_set, tmp_path):
    test_images = photo_set.parent / "source" / "test"
    for name in ("bee", "eel"):
        (tmp_path / "some" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "some" / name).symlink_to(test_images / name)
    cli("shard", tmp_path / "some", "--out", tmp_path / "set", "--split", "field")
    scores = json.loads(cli("eval", run, "--data", tmp_path / "set", "--json").out)
    assert [row for row in scores["per_class"] if row["support"]] == [results(run)["per_class"][at] for at in (1, 4)]
    cli("shard", fill(tmp_path / "other", {"bee": 1, "yak": 1}), "--out", tmp_path / "others", "--split", "test")
    assert "'yak'" in cli("eval", run, "--data", tmp_path / "others").out
