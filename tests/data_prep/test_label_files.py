import json
import os

import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sources.files.places import MAX_ANNOTATION_BYTES
from tests.samples import encoded, fill, picture, write_csv, write_tar

ROWS = [(f"img/{name}/{number:04d}.png", name) for name in ("ant", "red bee") for number in range(3)]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)


@pytest.fixture
def shard(cli, tmp_path):
    fill(tmp_path / "img", {"ant": 3, "red bee": 3})

    def run(name, content=None, *options, fails=None):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        out = tmp_path / f"set{len(list(tmp_path.glob('set*')))}"
        cli("shard", tmp_path / name, "--out", out, *options, fails=fails)
        return None if fails else ShardSet(out)

    return run


SAVED_AS = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "header case": CLEAN.replace("path,label", "File Name, LABEL"),
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "title": "Insects, summer 2026\n\n" + CLEAN,
    "windows paths": CLEAN.replace("img/", ".\\img\\").replace("/", "\\"),
    "no header": CLEAN.partition("\n")[2],
    "other order": "label,note,path\n" + "".join(f'"{label}",x,{path}\n' for path, label in reversed(ROWS)),
    "repeated row": CLEAN + CLEAN,
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_spreadsheet_as_people_save_it_gives_the_same_set(shard, text):
    clean, saved = shard("clean.csv", CLEAN), shard("saved.csv", text)
    assert saved.classes == ["ant", "red bee"]
    assert saved.manifest.fingerprint == clean.manifest.fingerprint
    assert saved.split("train").sources() == clean.split("train").sources()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + f"{ROWS[0][0]},wasp\n", "'ant' at line 2 and 'wasp' at line 8"),
        ("a.csv", CLEAN + "img/x.png,\n", "line 8 has no label"),
        ("a.csv", CLEAN + "img/x.png,bee, red\n", "line 8 has more cells"),
        ("a.csv", CLEAN.replace(",ant", ',"ant', 1), "quotation mark"),
        ("a.csv", CLEAN.replace(",ant", ",Ant", 1), "letter case"),
        ("a.csv", "where,what\nx,y\n", "no column names images"),
        ("a.csv", "path,label\n", "has a header and no rows"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", CLEAN.replace("img/", "elsewhere/"), "--root"),
        ("a.csv", f"path,label,split\n{ROWS[0][0]},ant,../up\n", "cannot name a split"),
        ("a.txt", f"{ROWS[0][0]} 0\n{ROWS[1][0]}\n", "line 2 has no label"),
        ("a.txt", f"{ROWS[0][0]} 4000000000\n", "not a class id"),
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{"annotations": [{"fpath": "x.png"}]}', "annotations[0] has no 'category_id'"),
        ("a.xlsx", "PK", "not an .xlsx workbook"),
        ("a.ods", "PK", "Save a table as CSV"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_faulty_file_is_refused_with_its_cause(shard, name, content, message):
    shard(name, content, fails=message)


def test_accents_in_a_path_match_however_they_are_spelt(shard, tmp_path):
    fill(tmp_path, {"K\u00e4fer": 1})
    assert "K\u00e4fer" in shard("a.csv", CLEAN + "Ka\u0308fer/0000.png,Ka\u0308fer\u200b\n").classes


def test_an_oversized_file_is_refused_unread(shard, tmp_path):
    (tmp_path / "huge.json").touch()
    os.truncate(tmp_path / "huge.json", MAX_ANNOTATION_BYTES + 1)
    shard("huge.json", fails="over the limit")


def test_splits_and_groups_come_from_their_columns(shard, tmp_path):
    write_csv(
        tmp_path / "s.csv",
        [
            ("path", "label", "split"),
            *((*row, s) for row, s in zip(ROWS, ["Train", "train", "Valid"] * 2, strict=True)),
        ],
    )
    assert shard("s.csv").manifest.splits["val"].counts == [1, 1]
    write_csv(
        tmp_path / "g.csv", [("path", "label", "group"), *((*row, g) for row, g in zip(ROWS, "ppqrrq", strict=True))]
    )
    assert shard("g.csv").split("val").sources() == [ROWS[2][0], ROWS[5][0]]


def test_integers_in_a_list_are_ids_and_gaps_are_kept(shard):
    lines = "".join(f"{path} {1 if label == 'ant' else 4}\r\n" for path, label in ROWS)
    listed = shard("a.txt", "My list of insects\r\n" + lines, "--holdout", "0")
    assert listed.manifest.splits["train"].counts == [0, 3, 0, 0, 3]


def test_both_kinds_of_json(shard):
    ids = [1 if label == "ant" else 3 for _, label in ROWS]
    coco = {
        "images": [{"id": 10 + at, "file_name": path} for at, (path, _) in enumerate(ROWS)],
        "annotations": [{"image_id": 10 + at, "category_id": label} for at, label in enumerate(ids)][::-1],
        "categories": [{"id": 3, "name": "bee"}, {"id": 1, "name": "ant"}],
    }
    tricks = {
        "num_classes": 5,
        "annotations": [{"fpath": path, "category_id": y} for (path, _), y in zip(ROWS, ids, strict=True)],
    }
    from_coco, from_tricks = shard("c.json", json.dumps(coco)), shard("t.json", json.dumps(tricks))
    assert from_coco.classes == ["0", "ant", "2", "bee"]
    assert from_tricks.manifest.splits["train"].counts == [0, 2, 0, 2, 0]
    assert from_coco.split("train").sources() == from_tricks.split("train").sources()


def test_webdataset_tars_and_no_name_leads_outside(shard, tmp_path):
    keys = ["../../escape", "/tmp/absolute", "plain"]
    members = {f"{key}.jpg": encoded(picture(0, at)) for at, key in enumerate(keys)} | {
        f"{key}.cls": b"2" for key in keys
    }
    write_tar(tmp_path / "train-0.tar", members)
    write_tar(
        tmp_path / "train-1.tar", {"a.png": encoded(picture(1, 0), "PNG"), "a.cls": b"0\n", "b.jpg": b"unlabelled"}
    )
    shard("train-{0..1}.tar", fails="train-1.tar:b: has no .cls member")
    assert shard("train-*.tar", None, "--skip-bad").manifest.splits["train"].counts == [1, 0, 3]
    named = shard("n.csv", CLEAN.replace(",ant", ",../../escape"))
    assert "../../escape" in named.classes
    assert not list(tmp_path.parent.rglob("escape*"))
