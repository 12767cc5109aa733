import json
import shutil

import pandas
import pytest
import torch

import longtail
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.inference import predictor, streaming
from longtail.trainer.inference.bulk import chunks
from longtail.trainer.inference.inputs import named_inputs
from longtail.trainer.model.network import Network
from tests.data_prep.set_server import s3_on_loopback, serving
from tests.helpers import results
from tests.samples import fill
from tests.trainer.inference.test_predict_files import ODD_NAMES, rows_of


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that the backbone is given for the cache."""
    sizes, features = [], Network.features
    monkeypatch.setattr(Network, "features", lambda own, pixels: sizes.append(len(pixels)) or features(own, pixels))
    return sizes


def assert_same_rows(found, expected, prefix=""):
    found, expected = (
        rows if isinstance(rows, pandas.DataFrame) else pandas.read_csv(rows) for rows in (found, expected)
    )
    found = found.assign(path=found["path"].str.removeprefix(prefix))
    pandas.testing.assert_frame_equal(found, expected, atol=1e-5)


def test_a_set_gives_the_rows_of_its_files_by_path_or_url(cli, photo_run, photo_set):
    source = photo_set.parent / "source"
    cli("predict", photo_run, source / "test", "--out", "files.csv", "--top-k", "2")
    assert "the split 'test'" in cli("predict", photo_run, photo_set, "--out", "set.csv", "--top-k", "2").err
    assert_same_rows("files.csv", "set.csv", f"{source}/")
    best = pandas.read_csv("set.csv")[::2]
    assert 100 * (best["path"].str.split("/").str[1] == best["label"]).mean() == pytest.approx(
        results(photo_run)["top1"]
    )
    with serving(photo_set) as server:
        longtail.predict(photo_run, server.url, out="url.csv", top_k=2)
        assert {name[:4] for name, _ in server.asked} == {"mani", "test"}
    assert_same_rows("url.csv", "set.csv")
    rows = json.loads(cli("predict", photo_run, photo_set, "--split", "all", "--json").out)
    opened = ShardSet(photo_set)
    assert [row["path"] for row in rows] == [
        name for own in opened.manifest.splits for name in opened.split(own).sources()
    ]
    cli("predict", photo_run, photo_set, "--split", "tets", fails="Did you mean 'test'")
    cli("predict", photo_run, source, "--split", "test", fails="none was given")
    cli("predict", photo_run, photo_set, source, fails="predicted alone")
    cli("predict", photo_run, source, "--out", "set.csv", "--top-k", "2", fails="another kind of source")


def test_of_a_grown_set_only_the_new_images_are_predicted(cli, photo_run, photo_set, tmp_path):
    cli("predict", photo_run, photo_set, "--split", "train", "--out", "rows.csv")
    cli("shard", photo_set, fill(tmp_path / "new", {"ant": 2}, first=5000), "--out", "grown", "--split", "train")
    assert "has 65 of the 67" in cli("predict", photo_run, "grown", "--split", "train", "--out", "rows.csv").err
    assert sorted(pandas.read_csv("rows.csv")["path"]) == sorted(ShardSet("grown").split("train").sources())


@pytest.mark.parametrize("of_a_set", [True, False])
def test_parts_join_into_the_rows_of_a_plain_command(cli, photo_run, photo_set, tmp_path, monkeypatch, of_a_set):
    monkeypatch.setattr(chunks, "ROWS_PER_CHUNK", 20)
    images = (photo_set, "--split", "all") if of_a_set else (photo_set.parent / "source",)
    words = "predict", photo_run, *images, "--top-k", "2", "--out"
    cli(*words, "plain.csv")
    for part in ("2/3", "0/3", "1/3"):
        cli(*words, "joined.csv", "--part", part)
    work = tmp_path / ".joined.csv.rows"
    sorted(work.glob("chunk-*"))[4].unlink()  # The middle work shard has lost its second chunk.
    cli(*words, "joined.csv", "--part", "1/3")
    cli(*words, "joined.csv", "--prior", "balanced", fails="another prior")
    assert "has 83 of the 83 images already" in cli(*words, "joined.csv").err
    assert_same_rows("joined.csv", "plain.csv")
    cli(*words, "joined.csv", "--part", "1/3")
    assert not list(work.glob("chunk-*"))  # The joined rows have these images already.


def test_the_join_does_what_the_parts_left(cli, photo_run, photos, tmp_path):
    card = tmp_path / "card"
    card.mkdir()
    for number in range(6):
        shutil.copy(photos[number], card / f"{number}.jpg")
    (card / "0.jpg").write_text("no")
    words = "predict", photo_run, "card", "--out"
    assert "has 2 of its 3" in cli(*words, "rows.csv", "--part", "0/2").err
    shutil.copy(photos[-1], card / "1.jpg")
    cli("predict", photo_run, photos[0], "--out", "rows.csv")  # Another command must keep the work shard's rows.
    assert "has 1 of the 6 images already" in cli(*words, "rows.csv", fails="0.jpg: not an image").err
    cli(*words, "plain.csv", fails="0.jpg")
    assert_same_rows(pandas.read_csv("rows.csv").sort_values("path")[1:].reset_index(drop=True), "plain.csv")
    cli("predict", photo_run, "card", "--part", "0/2", fails="need --out")
    cli(*words, "rows.csv", "--part", "2/2", fails="counting from 0")


@pytest.mark.processes
def test_processes_share_a_part_or_the_whole(cli, photo_run, photo_set, monkeypatch):
    words = "predict", photo_run, photo_set, "--split", "all", "--out"
    cli(*words, "plain.csv")
    monkeypatch.setattr(predictor.Predictor, "answers", lambda *_, **__: pytest.fail("a share was left undone"))
    cli(*words, "shared.csv", "--processes", "2")
    assert_same_rows("shared.csv", "plain.csv")
    cli("predict", photo_run, "--list", "-", "--out", "other.csv", "--processes", "2", fails="is no file")


def test_it_is_submitted_as_an_array_and_a_join(cli, photo_run, photo_set):
    words = "submit", "predict", photo_run, photo_set, "--parts", "3", "--gpus-per-node", "1", "--dry-run"
    scripts = cli(*words, "--out", "rows.parquet").out
    assert scripts.count(f"predict {photo_run} {photo_set} --out rows.parquet") == 2
    assert scripts.count("--array=0-2") == 1
    cli(*words, fails="needs --out")


def test_parquet_has_typed_columns_and_names_as_they_are(cli, photo_run, photos, tmp_path):
    names = [shutil.copy(photo, name) for photo, name in zip(photos, [*ODD_NAMES[:4], "007", "NA"], strict=False)]
    cli("predict", photo_run, *names[:4], "--out", "rows.parquet", "--part", "1/2")
    assert not (tmp_path / "rows.parquet").exists()
    cli("predict", photo_run, *names[:4], "--out", "rows.parquet")
    assert "has 4 of the 6" in cli("predict", photo_run, *names, "--out", "rows.parquet").err
    found = pandas.read_parquet("rows.parquet")
    expected = pandas.DataFrame(json.loads(cli("predict", photo_run, *names, "--json").out))
    assert_same_rows(*(rows.sort_values("path", ignore_index=True) for rows in (found, expected)))
    found.assign(checked=True).to_parquet("rows.parquet")
    cli("predict", photo_run, *names, "--out", "rows.parquet", fails="not one that `predict --out` began")
    cli("predict", photo_run, *names, "--out", "rows.xlsx", fails=".csv or .parquet")


def test_features_come_from_the_cache_whatever_the_source(cli, photo_run, photo_set, tmp_path, computed):
    words = "predict", photo_run, photo_set.parent / "source", "--top-k", "2", "--out"
    cli("predict", photo_run, photo_set, "--split", "train", "--out", "set.csv")
    assert computed == [32, 32, 32]
    assert "features of 65 images came from the cache" in cli(*words, "mixed.csv").err
    assert "features of 83 images" in cli(*words, "cached.csv").err
    assert computed == [32, 32, 32, 32]
    for file in (tmp_path / "cache/longtail/features").glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9] + b"\x55" * 9)
    assert "came from the cache" not in cli(*words, "computed.csv").err
    assert_same_rows("mixed.csv", "computed.csv")
    assert_same_rows("cached.csv", "computed.csv")
    plain = longtail.Predictor(photo_run).predict(words[2], top_k=2)
    assert_same_rows(pandas.DataFrame(row._asdict() for row in plain), "cached.csv")


@pytest.mark.parametrize("precision", ["fp32", "half"])
@pytest.mark.parametrize("cache_gb", ["0", "1"])
def test_an_answer_does_not_depend_on_the_other_images(cli, photo_run, photo_set, monkeypatch, precision, cache_gb):
    monkeypatch.setenv("LONGTAIL_FEATURE_CACHE_GB", cache_gb)
    monkeypatch.setattr(predictor, "faster_half_type", lambda device, model: torch.bfloat16)
    files = sorted((photo_set.parent / "source").glob("*/*/*"))

    def probabilities(*paths, precision=precision):
        rows = json.loads(cli("predict", photo_run, *paths, "--precision", precision, "--json").out)
        return [row["probability"] for row in rows]

    alone = [probabilities(file)[0] for file in files[:3]]
    exact = probabilities(*files, precision="fp32")  # Its cached features must not serve half precision.
    together = probabilities(*reversed(files))[::-1]
    model = longtail.Predictor(photo_run, precision=precision)
    assert alone == pytest.approx(together[:3], abs=1e-5)
    assert [model.predict(file)[0].probability for file in files[-9:]] == pytest.approx(together[-9:], abs=1e-5)
    assert (together == pytest.approx(exact, abs=1e-5)) == (precision == "fp32")


def test_half_precision_is_a_choice_that_a_file_remembers(cli, photo_run, photos, monkeypatch):
    monkeypatch.setattr(predictor, "faster_half_type", lambda device, model: torch.bfloat16)
    few, many = (rows_of(cli("predict", photo_run, *paths, "--csv").out) for paths in (photos, photos * 90))
    assert [float(row["probability"]) for row in many] == pytest.approx(
        [float(row["probability"]) for row in few] * 90, abs=1e-5
    )
    cli("predict", photo_run, *photos, "--out", "rows.csv", "--precision", "half", "--part", "0/2")
    cli("predict", photo_run, *photos, "--out", "rows.csv", fails="another precision")


@pytest.mark.parametrize("fault", ["memory", "overflow"])
def test_a_batch_that_fails_on_the_device_is_run_again(photo_run, photos, monkeypatch, fault):
    model, features = longtail.Predictor(photo_run), Network.features
    expected = model.predict(photos)

    def faulty(network, pixels):
        if fault == "memory" and len(pixels) > 5:
            raise torch.OutOfMemoryError
        return features(network, pixels) * (torch.inf if network.autocast else 1)

    monkeypatch.setattr(Network, "features", faulty)
    model.network.autocast = torch.float16 if fault == "overflow" else None
    found = [rows[0] for rows in model.answers(named_inputs(photos), 1, bulk=True)]
    assert [row.probability for row in found] == pytest.approx([row.probability for row in expected], abs=1e-5)


def test_stream_answers_a_batch_before_it_takes_the_next(photo_run, photos, monkeypatch):
    monkeypatch.setattr(streaming, "CPU_BATCH_SIZE", 4)
    remaining = iter(photos)
    next(longtail.Predictor(photo_run).stream(remaining))
    assert len(list(remaining)) == len(photos) - 4


@pytest.mark.processes
def test_photos_in_a_bucket(cli, photo_run, photos, tmp_path, monkeypatch):
    top = photos[0].parent.parent
    cli("predict", photo_run, top, "--out", "local.csv")
    local = pandas.read_csv("local.csv")
    local["path"] = local["path"].str.removeprefix(f"{top}/")
    with s3_on_loopback(monkeypatch) as client:
        for photo in photos:
            client.put_object(Body=photo.read_bytes(), Bucket="sets", Key=f"new/{photo.relative_to(top)}")
        cli("predict", photo_run, "s3://sets/new", "--out", "rows.csv")
        assert_same_rows("rows.csv", local, "s3://sets/new/")
        client.put_object(Body=photos[-1].read_bytes(), Bucket="sets", Key=f"new/{local['path'][0]}")
        assert "has 11 of the 12" in cli("predict", photo_run, "s3://sets/new/", "--out", "rows.csv").err
        (tmp_path / "list.txt").write_text(f"s3://sets/new/{local['path'][3]}\ns3://sets/gone.jpg\n{photos[3]}")
        rows = rows_of(cli("predict", photo_run, "--list", "list.txt", "--csv", fails="s3://sets/gone.jpg").out)
        assert [row["label"] for row in rows] == [local["label"][3]] * 2
        assert "SECRET" not in cli("predict", photo_run, "s3://sets/a.jpg?sig=SECRET", fails="or a query").err
