import csv
import errno
import io
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from longtail.trainer.inference.bulk import chunks
from longtail.trainer.inference.bulk.predict_files import BulkPrediction
from longtail.trainer.inference.bulk.predict_sources import FileSource, ImageList
from longtail.trainer.inference.predictor import Predictor
from tests.helpers import ROOT

ODD_NAMES = ["a\rb.jpg", 'c"\n,d.jpg', "=e.jpg", "'=e.jpg", os.fsdecode(b"f\xff.jpg")]


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def paths_in(file):
    return [row["path"] for row in rows_of(file.read_bytes().decode())]


def predict_files(predictor, files, top_k, out):
    BulkPrediction(predictor, ImageList(FileSource(list(map(str, files)), None)), top_k).write_whole(out)


@pytest.fixture
def odd_files(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [Path(shutil.copy(photo, name)) for photo, name in zip(photos, ODD_NAMES, strict=False)]


def test_a_line_break_in_a_name_stays_in_its_cell(cli, photo_run, odd_files):
    assert [row["path"] for row in rows_of(cli("predict", photo_run, *odd_files[:2], "--csv").out)] == ODD_NAMES[:2]


@pytest.mark.parametrize("is_continued", [False, True])
def test_a_kill_before_any_write_loses_nothing(photo_run, odd_files, monkeypatch, is_continued):
    monkeypatch.setattr(chunks, "ROWS_PER_CHUNK", 4)
    predictor, replace = Predictor(photo_run), Path.replace
    predict_files(predictor, odd_files * 2, 2, Path("plain.csv"))
    paths = paths_in(Path("plain.csv"))
    assert len(paths) == 2 * len(odd_files)
    for allowed in count():
        out, renames = Path(f"{allowed}.csv"), count()
        if is_continued:  # The last command does not list this image, so it could not make up for losing it.
            predict_files(predictor, odd_files[:1], 2, out)

        def dying(path, target, allowed=allowed, renames=renames):
            if next(renames) >= allowed:
                raise KeyboardInterrupt
            return replace(path, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "replace", dying)
                predict_files(predictor, odd_files[is_continued:], 2, out)
            break
        except KeyboardInterrupt:
            predict_files(predictor, odd_files[is_continued:], 2, out)
            assert paths_in(out) == paths
    assert allowed >= 6


def test_an_interrupted_command_keeps_the_rows_that_it_had(cli, photo_run, photos, tmp_path, monkeypatch):
    def interrupted(*arguments, answers=Predictor.answers, **keywords):
        for _, answer in zip(range(5), answers(*arguments, **keywords), strict=False):
            yield answer
        raise KeyboardInterrupt

    words = "predict", photo_run, *photos, "--out", tmp_path / "labels.csv"
    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "answers", interrupted)
        cli(*words, fails="")
    assert "has 5 of the 12 images already" in cli(*words).err
    assert paths_in(tmp_path / "labels.csv") == list(map(str, photos))


@pytest.mark.parametrize("name", ["labels.csv", "it's [1]*/a=b/labels.CSV"])
def test_the_file_holds_what_csv_prints(cli, photo_run, odd_files, name):
    for options in (["--top-k", "2"], ["--confidence", "0.999999"]):
        cli("predict", photo_run, *odd_files, "--out", name, *options)
        assert Path(name).read_bytes().decode() == cli("predict", photo_run, *odd_files, "--csv", *options).out
        Path(name).unlink()  # Deleting the file begins it anew, here with other options.


def test_a_file_that_was_edited_is_not_replaced(cli, photo_run, photos, tmp_path):
    out = tmp_path / "labels.csv"
    cli("predict", photo_run, photos[0], "--out", out)
    out.write_text(edited := out.read_text().replace(",train,", ",checked,"))
    cli("predict", photo_run, *photos, "--out", out, fails="has been edited")
    assert out.read_text() == edited


def test_an_image_that_went_bad_loses_its_rows(cli, photo_run, odd_files):
    cli("predict", photo_run, *odd_files[:2], "--out", "labels.csv")
    odd_files[0].write_text("no")
    cli("predict", photo_run, *odd_files[:2], "--out", "labels.csv", fails="not an image")
    cli("predict", photo_run, odd_files[1], "--out", "labels.csv")
    assert paths_in(Path("labels.csv")) == ODD_NAMES[1:2]


@pytest.mark.processes
def test_no_join_deletes_chunks_while_a_work_shard_runs(cli, photo_run, photos, tmp_path):
    words = "predict", photo_run, *photos[:2], "--out", tmp_path / "labels.csv"
    cli(*words, "--part", "0/2")
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1]), fcntl.LOCK_SH); print(flush=True); input()"
    command = [sys.executable, "-c", hold, tmp_path / ".labels.csv.rows/rows.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shard:
        shard.stdout.readline()
        cli(*words, "--part", "1/2")
        cli(*words, fails="Another `longtail predict` is writing")
        shard.communicate(b"\n")
    assert "has 2 of the 2 images already" in cli(*words).err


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


def test_a_file_of_other_predictions_is_left_as_it_is(cli, photo_run, odd_files, tmp_path):
    out, own = tmp_path / "labels.csv", tmp_path / "own.csv"
    own.write_text("path,label\n")
    cli("predict", photo_run, odd_files[0], "--out", out)
    before = out.read_bytes()
    cli("predict", photo_run, *odd_files, "--out", own, fails="not one that `predict --out` began")
    cli("predict", photo_run, *odd_files, "--out", out, "--top-k", "2", fails="another top-k")
    cli("predict", photo_run, *odd_files, "--out", out, "--prior", "balanced", fails="another prior")
    cli("predict", ROOT / "tests/data/format-1/finished", *odd_files, "--out", out, fails="another model")
    assert (out.read_bytes(), own.read_text()) == (before, "path,label\n")


def test_a_file_whose_content_changed_gets_new_rows(cli, photo_run, photos, tmp_path):
    """As when a card reuses its names. The size and the time of modification stay the same."""
    card, out = tmp_path / "card", tmp_path / "labels.csv"
    card.mkdir()

    def put(photo, name):
        (card / name).write_bytes(photo.read_bytes().ljust(1 << 16))
        os.utime(card / name, (0, 0))

    for name in ("1.jpg", "2.jpg", "3.jpg"):
        put(photos[0], name)
    cli("predict", photo_run, card, "--out", out, "--top-k", "2")
    before = rows_of(out.read_text())
    put(photos[-1], "1.jpg")
    (card / "3.jpg").unlink()
    assert "has 1 of the 2 images already" in cli("predict", photo_run, card, "--out", out, "--top-k", "2").err
    fresh = rows_of(cli("predict", photo_run, card / "1.jpg", "--csv", "--top-k", "2").out)
    assert fresh != before[:2]
    assert rows_of(out.read_text()) == before[2:] + fresh
    assert "has 2 of the 2 images already" in cli("predict", photo_run, card, "--out", out, "--top-k", "2").err


def test_a_file_has_one_row_by_whatever_path_it_is_named(cli, photo_run, odd_files, photos, tmp_path, monkeypatch):
    out, other, files = tmp_path / "labels.csv", tmp_path / "other", odd_files[:3]
    other.mkdir()
    (other / "link").symlink_to(tmp_path)
    cli("predict", photo_run, *files, "--out", out)
    whole = out.read_bytes()
    monkeypatch.chdir(other)
    for folder in (tmp_path, Path(".."), Path("link")):
        answer = cli("predict", photo_run, *(folder / file for file in files), "--out", out)
        assert "3 of the 3 images already" in answer.err
    assert out.read_bytes() == whole
    namesake = shutil.copy(photos[-1], files[0])
    cli("predict", photo_run, namesake, "--out", out)
    assert paths_in(out)[3:] == [str(other / namesake)]


def test_a_url_is_refused_without_its_password(cli, photo_run, photos, tiny_set, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = "s3://me:SECRET@bucket/a.csv?sig=SECRET"
    for words in (
        ("predict", url, photos[0]),
        *(("predict", photo_run, photos[0], option, url) for option in ("--out", "--list", "--prior")),
        ("export", photo_run, "--format", "pt2", "--out", url),
        ("audit", photo_run, "--data", tiny_set, "--out", url),
        ("eval", photo_run, "--data", tiny_set, "--taxonomy", url),
    ):
        answer = cli(*words, fails="is a URL")
        assert "SECRET" not in answer.out + answer.err
    assert not list(tmp_path.iterdir())


def test_a_list_as_windows_saves_it(cli, photo_run, photos, tmp_path):
    listing = tmp_path / "files.txt"
    text = f'{photos[0]}\r\n\r\n"{photos[5]}" \r\n{tmp_path}/gone.jpg\r\n{photos[2].parent}'
    listing.write_bytes(text.encode("utf-8-sig"))
    answer = cli("predict", photo_run, "--list", listing, "--csv", fails="gone.jpg: no such file")
    assert [row["path"] for row in rows_of(answer.out)] == [str(photos[at]) for at in (0, 5, 2, 3)]
    listing.write_bytes(text.encode("utf-16"))
    cli("predict", photo_run, "--list", listing, fails="UTF-8")
