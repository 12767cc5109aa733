import shutil

import duckdb
import numpy as np
import pytest

import longtail
from tests.helpers import need_extra, train


@pytest.fixture(scope="module")
def run(tiny_set, tmp_path_factory):
    need_extra("pyarrow")
    return train("ce", tiny_set, tmp_path_factory.mktemp("embed"), "epochs=1")


def read(file):
    table = duckdb.read_parquet(str(file))
    assert (table.columns, list(map(str, table.types))) == (["path", "embedding"], ["VARCHAR", "FLOAT[]"])
    paths, features = zip(*table.fetchall(), strict=True)
    return list(paths), np.array(features, np.float32)


def test_files_are_embedded_in_parts_and_only_once(run, tiny_set, tmp_path, cli):
    photos, out = shutil.copytree(tiny_set.parent / "source" / "test", tmp_path / "photos"), tmp_path / "all.parquet"
    cli("embed", run, photos, "--out", out, "--part", "1/2")
    assert "6 of the 12 images already" in cli("embed", run, photos, "--out", out).err
    (photos / "broken.jpg").write_text("not an image")
    shutil.copy(photos / "ant" / "2000.png", photos / "new.png")
    assert "12 of the 14 images already" in cli("embed", run, photos, "--out", out, fails="broken.jpg").err
    paths, features = read(out)
    assert sorted(paths) == sorted(map(str, photos.rglob("*.png")))
    np.testing.assert_allclose(features, longtail.Predictor(run).embed(paths), atol=1e-5)
    cli("predict", run, photos, "--out", out, fails="was begun with another")
    cli("embed", run, photos, "--out", tmp_path / "all.csv", fails=".parquet")


@pytest.mark.processes
def test_several_processes_embed_a_set(run, tiny_set, tmp_path):
    paths, features = read(longtail.embed(run, tiny_set, out=tmp_path / "val.parquet", split="val", processes=2))
    files = [tiny_set.parent / "source" / path for path in paths]
    assert len(files) == 6
    np.testing.assert_allclose(features, longtail.Predictor(run).embed(files), atol=1e-5)
