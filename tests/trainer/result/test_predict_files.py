import csv
import errno
import io
import os
import shutil
from pathlib import Path

import pytest

from longtail.trainer.result import predictor as predicting
from longtail.trainer.result.predict_files import predict_files
from longtail.trainer.result.predictor import Predictor
from tests.helpers import ROOT

ODD_NAMES = ["a\rb.jpg", 'c"\n,d.jpg', "=e.jpg", "'=e.jpg", os.fsdecode(b"f\xff.jpg")]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def paths_in(file):
    return [row["path"] for row in rows_of(file.read_bytes().decode())]


@pytest.fixture
def odd_files(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [Path(shutil.copy(photo, name)) for photo, name in zip(photos, ODD_NAMES, strict=False)]


def test_a_line_break_in_a_name_stays_in_its_cell(cli, photo_run, odd_files):
    assert [row["path"] for row in rows_of(cli("predict", photo_run, *odd_files[:2], "--csv").out)] == ODD_NAMES[:2]


def test_a_file_cut_anywhere_continues_with_each_image_once(photo_run, odd_files):
    predictor, out = Predictor(photo_run), Path("labels.csv")
    predict_files(predictor, odd_files * 2, None, 2, out)
    whole, paths = out.read_bytes(), paths_in(out)
    assert len(paths) == 2 * len(odd_files)
    for length in [0, *range(whole.index(b"\n") + 1, len(whole), 9), len(whole)]:
        out.write_bytes(whole[:length])
        predict_files(predictor, odd_files, None, 2, out)
        assert paths_in(out) == paths


def test_rows_are_written_before_the_last_image_is_read(photo_run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "BATCH_SIZE", 4)
    predictor, out, written = Predictor(photo_run), tmp_path / "labels.csv", []
    view = predictor.view
    predictor.view = lambda data: written.append(len(paths_in(out))) or view(data)
    predict_files(predictor, photos, None, 1, out)
    assert written == [0] * 4 + [4] * 4 + [8] * 4


def test_an_image_that_failed_is_tried_again(cli, photo_run, photos, tmp_path, monkeypatch):
    def unless_first(path, read=Path.read_bytes):
        if path == photos[0]:
            raise OSError(errno.EACCES, "Permission denied")
        return read(path)

    words = "predict", photo_run, *photos[:3], "--out", tmp_path / "labels.csv"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", unless_first)
        cli(*words, fails="Permission denied")
    assert "has 2 of the 3 images already" in cli(*words).err
    assert paths_in(tmp_path / "labels.csv") == [str(photos[at]) for at in (1, 2, 0)]


def test_a_file_of_other_predictions_is_left_as_it_is(cli, photo_run, odd_files, tmp_path, monkeypatch):
    out, own = tmp_path / "labels.csv", tmp_path / "own.csv"
    own.write_text("path,label\n")
    cli("predict", photo_run, odd_files[0], "--out", out)
    before = out.read_bytes()
    cli("predict", photo_run, *odd_files, "--out", own, fails="not one that `predict --out` began")
    cli("predict", photo_run, *odd_files, "--out", out, "--top-k", "2", fails="another top-k")
    cli("predict", photo_run, *odd_files, "--out", out, "--prior", "balanced", fails="another prior")
    cli("predict", ROOT / "tests/data/format-1/finished", *odd_files, "--out", out, fails="another model")
    monkeypatch.chdir(photo_run)
    cli("predict", photo_run, tmp_path, "--out", out, fails="Continue it from there")
    assert (out.read_bytes(), own.read_text()) == (before, "path,label\n")


def test_a_list_as_windows_saves_it(cli, photo_run, photos, tmp_path):
    listing = tmp_path / "files.txt"
    text = f'{photos[0]}\r\n\r\n"{photos[5]}" \r\n{tmp_path}/gone.jpg\r\n{photos[2].parent}'
    listing.write_bytes(text.encode("utf-8-sig"))
    answer = cli("predict", photo_run, "--list", listing, "--csv", fails="gone.jpg: no such file")
    assert [row["path"] for row in rows_of(answer.out)] == [str(photos[at]) for at in (0, 5, 2, 3)]
    listing.write_bytes(text.encode("utf-16"))
    cli("predict", photo_run, "--list", listing, fails="UTF-8")
