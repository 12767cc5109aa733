"""Sources whose labels are hard to reach: each is read, or refused with advice that works."""

import json
from pathlib import Path

import pytest

import longtail
from longtail.common.errors import UserError
from longtail.data_prep.sources.missing_values import means_no_label
from tests.data_prep.readings import Reading, write
from tests.samples import fill, write_tar

IMAGES = [f"{number:02d}.jpg" for number in range(12)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(*sources, **options):
    with pytest.raises(UserError) as error:
        Reading(*sources, **options)
    return str(error.value)


def table(header, *columns, separator=",", name="a.csv"):
    rows = [separator.join(map(str, row)) for row in zip(IMAGES, *columns, strict=True)]
    write(IMAGES)
    write({name: "\n".join([header, *rows])})
    return name


def test_val_takes_its_labels_from_a_table_while_train_has_class_folders():
    train = {f"train/{kind}/{kind}{n}.jpg": kind for kind in ("elm", "oak") for n in range(2)}
    val = {"val/v0.jpg": "oak", "val/v1.jpg": "elm"}
    write([f"d/{name}" for name in train | val])
    write({"d/answers.csv": "ImageId,PredictionString\nv0,oak\nv1,elm"})
    assert "answers.csv lists them. If its labels are in 'PredictionString', name it with" in Reading("d").printed
    reading = Reading("d", label_column="PredictionString")
    assert reading.labels == train | val
    assert reading.splits == {name: name.partition("/")[0] for name in train | val}
    write({"d/answers.csv": "ImageId,PredictionString\nv0,oak 1 2 3 4\nv1,elm 5 6 7 8"})
    assert "--query" in refused("d", label_column="PredictionString")


@pytest.mark.parametrize("suffix", ["txt", "label", "class.txt"])
@pytest.mark.parametrize(("tars", "extra"), [(1, {}), (2, {}), (1, {"json": '{"width": 3, "height": 4}'})])
def test_labels_in_another_member_of_a_tar(suffix, tars, extra):
    kinds = ["elm", "red oak"] * 2
    for tar in range(tars):
        samples = [{"jpg": "", suffix: f"{kind}\n"} | extra for kind in kinds]
        members = {f"{n}.{own}": text.encode() for n, sample in enumerate(samples) for own, text in sample.items()}
        write_tar(Path(f"part-{tar}.tar"), members)
    assert f"--label-column {suffix}" in refused("part-*.tar")
    assert list(Reading("part-*.tar", label_column=suffix).labels.values()) == kinds * tars


def test_a_member_that_is_not_text_is_never_decoded():
    write_tar(Path("a.tar"), {"0.jpg": b"", "0.pyd": b"\x80\x04K\x01."})
    assert "pickles are not read" in refused("a.tar", label_column="pyd")


@pytest.mark.parametrize(
    ("file", "name", "index"),
    [
        ("shard.00000.mds.zstd", "MDS", {"shards": [{"raw_data": {"basename": "shard.00000.mds"}}]}),
        ("chunk-0-0.bin", "LitData", {"chunks": [{"filename": "chunk-0-0.bin"}]}),
        ("train.beton", "FFCV", None),
        ("train-00000-of-01024", "TFRecord", None),
    ],
)
def test_another_loaders_format_is_named(file, name, index):
    write({f"d/train/{file}": "data", "d/train/index.json": json.dumps(index)})
    for source in ["d", f"d/train/{file}", "d/train/index.json"][: 3 if index else 2]:
        assert name in refused(source) and "original images" in refused(source)


@pytest.mark.parametrize("first", [[0, 1, 2] * 4, [17, 230, 998] * 4])
def test_two_untitled_columns_of_ids_need_a_choice(first):
    name = table("", first, [0, 1] * 6, separator=" ", name="a.txt")
    assert "could each be the label" in refused(name)
    assert list(Reading(name, label_column="2").labels.values()) == list(map(str, first))


@pytest.mark.parametrize(("header", "separator", "name"), [("path,label", ",", "a.csv"), ("", " ", "a.txt")])
def test_leading_zeros_reach_the_catalog(header, separator, name):
    catalog = Reading(table(header, ["0101", "101", "7.0"] * 4, separator=separator, name=name)).catalog
    assert [entry.label for entry in catalog.entries] == ["0101", "101", "7"] * 4


def test_na_is_a_class_only_where_that_is_plainly_meant():
    reading = Reading(table("path,label", ["EU", "NA", "SA"] * 4))
    assert reading.classes == ["EU", "SA"] and "write it as 'NA" in reading.rejected["01.jpg"]
    assert Reading(table("path,label", ["EU", "'NA", "SA"] * 4)).classes == ["EU", "NA", "SA"]

    fill(Path("p"), {"EU": 2, "NA": 2})
    write({"b.csv": "path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in Path("p").glob("*/*"))})
    made = longtail.shard("b.csv", out="one", holdout=0, workers=1)
    assert made.classes == ["EU", "NA"]
    assert Reading(made, table("path,label", ["EU", "NA"] * 6)).labels["01.jpg"] == "NA"


def test_the_names_that_mean_no_label():
    assert all(map(means_no_label, ["", " ", "NA", "n/a", "?", "-", "#REF!"]))
    assert not means_no_label("Nan") and not means_no_label("NA", classes=["EU", "NA"])
