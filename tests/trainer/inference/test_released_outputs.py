"""Outputs that release 0.3 left unfinished.

That release wrote tests/data/predictions-0.3 with the format-2 model and set, and `--top-k 2`. The test split has
four images. rows.csv is cut off within the third, and work shard 1/2 has the last two. rows.parquet has the val
split, and its work shard 0/2 has the first two test images.
"""

import json
import os
import shutil
from pathlib import Path

import pandas
import pytest

from longtail.common.files import digest
from longtail.trainer.inference.predictor import Predictor
from tests.helpers import ROOT
from tests.trainer.inference.test_predict_files import ODD_NAMES, paths_in

OLD = ROOT / "tests/data/format-2"
WORDS = "predict", OLD / "finished", OLD / "set", "--top-k", "2", "--out"


@pytest.fixture(autouse=True)
def old_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/predictions-0.3", tmp_path / "old"))


def test_a_csv_file_and_its_work_shard_are_joined_without_predicting(cli):
    first, second = (Path(name).read_text().splitlines() for name in ("rows.csv", ".rows.csv.rows/1-of-2.csv"))
    cli(*WORDS, "rows.csv", "--prior", "train", fails="another prior")
    for _ in range(2):
        assert "has 4 of the 4 images already" in cli(*WORDS, "rows.csv").err
        assert Path("rows.csv").read_text().splitlines() == first[:5] + second[1:]
    assert not list(Path().glob(".rows.csv.[js]*"))


def test_a_parquet_file_keeps_the_rows_of_other_images(cli):
    before = pandas.read_parquet("rows.parquet")
    assert "has 2 of the 4 images already" in cli(*WORDS, "rows.parquet").err
    after = pandas.read_parquet("rows.parquet")
    pandas.testing.assert_frame_equal(after[: len(before)], before)
    cli(*WORDS, "rows.parquet", "--split", "val")
    assert sorted(pandas.read_parquet("rows.parquet")["path"]) == sorted(after["path"])


def test_edited_files_are_left_as_they_are(cli):
    pandas.read_parquet("rows.parquet").assign(checked=True).to_parquet("rows.parquet")
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("false\n", "false,checked\n"))
    for name in ("rows.csv", "rows.parquet"):
        before = Path(name).read_bytes()
        cli(*WORDS, name, fails="has been edited")
        assert Path(name).read_bytes() == before


def test_only_the_local_files_that_changed_are_predicted_again(cli, photo_run, photos):
    """A file's stamp holds its ctime, which no stored fixture can have, so this writes release 0.3's records itself."""
    names = [shutil.copy(photo, name) for photo, name in zip(photos, ODD_NAMES[:3], strict=False)]
    out = Path("labels.csv")
    out.write_bytes(cli("predict", photo_run, *names, "--csv").out.encode())
    cells, settings = paths_in(out), Predictor(photo_run).identity()
    del settings["precision"]
    Path(".labels.csv.json").write_text(json.dumps({"version": 1, "folder": str(Path.cwd()), "top_k": 1, **settings}))
    with Path(".labels.csv.stamps").open("w") as stamps:
        for cell, file in zip(cells, map(Path, names), strict=True):
            stamps.write(digest([cell, os.fsencode(file.resolve()).hex()]))
            stamps.write(digest([file.stat().st_size, file.stat().st_mtime_ns, file.stat().st_ctime_ns]))
    shutil.copy(photos[-1], names[0])
    assert "has 2 of the 3 images already" in cli("predict", photo_run, *names, "--out", out).err
    assert paths_in(out) == [*cells[1:], cells[0]]
