import json
import pickle

import numpy as np
import pytest
from torchvision.datasets import cifar

from longtail.data_prep.dataset.shard_set import ShardSet
from tests.samples import encoded, picture, write_tar


def unpack(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def test_inaturalist_from_archives_with_json_and_from_folders_with_lists(cli, tmp_path):
    labels = {"train": [0, 0, 2, 2, 10], "val": [0, 2, 10]}
    paths = {
        split: [f"train_val2018/Aves/{y}/{split}{at}.jpg" for at, y in enumerate(ys)] for split, ys in labels.items()
    }
    images = {path: encoded(picture(1, at)) for at, path in enumerate(paths["val"] + paths["train"])}
    names = {"categories.json": json.dumps([{"id": y, "name": f"Species {y}"} for y in range(11)]).encode()}
    packed, loose = unpack(tmp_path / "packed", names), unpack(tmp_path / "loose", images | names)
    write_tar(packed / "train_val2018.tar.gz", images)
    for split, ys in labels.items():
        document = {
            "images": [{"id": at, "file_name": path} for at, path in enumerate(paths[split])],
            "annotations": [{"id": at, "image_id": at, "category_id": y} for at, y in enumerate(ys)],
            "categories": [{"id": y, "name": str(y)} for y in range(11)],
        }
        write_tar(packed / f"{split}2018.json.tar.gz", {f"{split}2018.json": json.dumps(document).encode()})
        (loose / f"iNaturalist18_{split}.txt").write_text(
            "\n".join(f"{p} {y}" for p, y in zip(paths[split], ys, strict=True))
        )

    printed = cli("shard", "inat2018", "--root", packed, "--out", tmp_path / "a").out
    cli("shard", "inat2018", "--root", loose, "--out", tmp_path / "b")
    first, second = ShardSet(tmp_path / "a"), ShardSet(tmp_path / "b")
    assert first.manifest.fingerprint == second.manifest.fingerprint
    assert first.classes[10] == "Species 10"
    assert first.split("train").labels.tolist() == labels["train"]
    assert first.split("train").read(4) == images[paths["train"][4]]
    assert "5 train images, not 437,513" in printed

    whole = (packed / "train_val2018.tar.gz").read_bytes()
    (packed / "train_val2018.tar.gz").write_bytes(whole[: len(whole) // 2])
    cli("shard", "inat2018", "--root", packed, "--out", tmp_path / "c", fails="train_val2018.tar.gz is cut short")


@pytest.mark.parametrize("flat_list", [False, True])
@pytest.mark.parametrize("flat_folder", [False, True])
def test_imagenet_lt_from_the_tar_of_tars_and_from_folders(cli, tmp_path, flat_list, flat_folder):
    wnids = ["n01", "n02"]
    inner = {w: {f"{w}_{at}.JPEG": encoded(picture(y, at)) for at in range(4)} for y, w in enumerate(wnids)}
    val = {w: f"ILSVRC2012_val_0000000{y}.JPEG" for y, w in enumerate(wnids)}
    val_images = {name: encoded(picture(5, y)) for y, name in enumerate(val.values())}
    lines = {
        "train": [f"train/{w}/{w}_{at}.JPEG {y}" for y, w in enumerate(wnids) for at in (0, 1)],
        "val": [f"train/{w}/{w}_2.JPEG {y}" for y, w in enumerate(wnids)],
        "test": [f"val/{'' if flat_list else w + '/'}{val[w]} {y}" for y, w in enumerate(wnids)],
    }
    lists = {f"ImageNet_LT_{split}.txt": "\n".join(rows).encode() for split, rows in lines.items()}
    packed = unpack(tmp_path / "packed", lists)
    tars = {f"{w}.tar": write_tar(tmp_path / f"{w}.tar", files).read_bytes() for w, files in inner.items()}
    write_tar(packed / "ILSVRC2012_img_train.tar", tars)
    write_tar(packed / "ILSVRC2012_img_val.tar", val_images)
    loose = unpack(tmp_path / "loose", lists | {f"train/{w}/{n}": data for w in wnids for n, data in inner[w].items()})
    unpack(loose, {f"val/{'' if flat_folder else w + '/'}{name}": val_images[name] for w, name in val.items()})

    for root in (packed, loose):
        cli("shard", "imagenet-lt", "--root", root, "--out", root / "set")
    manifest = ShardSet(packed / "set").manifest
    assert manifest.fingerprint == ShardSet(loose / "set").manifest.fingerprint
    assert manifest.classes == wnids
    assert {name: split.counts for name, split in manifest.splits.items()} == {
        "train": [2, 2],
        "val": [1, 1],
        "test": [1, 1],
    }


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("is_easy", [False, True])
def test_places_lt_in_both_of_its_layouts(cli, tmp_path, is_easy, packed):
    scenes = ["airfield", "bakery-shop"]
    lines = {
        "train": [f"train/{scene}/0000000{at}.jpg" for scene in scenes for at in (1, 2)],
        "val": [f"train/{scene}/00000003.jpg" for scene in scenes],
        "test": [f"val/{scene}/Places365_val_0000000{at}.jpg" for at, scene in enumerate(scenes)],
    }
    images = {path: encoded(picture(1, at)) for at, path in enumerate(path for own in lines.values() for path in own)}
    parts = {"places365standard_easyformat.tar": {f"places365_standard/{path}": data for path, data in images.items()}}
    if not is_easy:
        train = {f"data_256/{p[6]}/{p[6:].replace('-', '/')}": data for p, data in images.items() if p[0] == "t"}
        val = {f"val_256/{p.split('/')[2]}": data for p, data in images.items() if p[0] == "v"}
        parts = {"train_256_places365standard.tar": train, "val_256.tar": val}
    for name, files in parts.items():
        write_tar(tmp_path / name, files) if packed else unpack(tmp_path, files)
    for split, paths in lines.items():
        rows = [f"{path} {scenes.index(path.split('/')[1])}" for path in paths]
        (tmp_path / f"Places_LT_{split}.txt").write_text("\n".join(rows))

    printed = cli("shard", "places-lt", "--root", tmp_path, "--out", tmp_path / "set", "--workers", "1").out
    made = ShardSet(tmp_path / "set")
    assert made.classes == scenes
    for name, paths in lines.items():
        assert [made.split(name).read(row) for row in range(len(paths))] == [images[path] for path in paths]
    assert "4 train images, not 62,500" in printed


def test_missing_lists_say_where_to_get_them(cli, tmp_path):
    cli("shard", "imagenet-lt", "--root", tmp_path, "--out", tmp_path / "set", fails="classifier-balancing")


def test_cifar_comes_through_torchvision_and_is_cut(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "check_integrity", lambda path, md5: True)  # these are not the official bytes
    rows = np.random.default_rng(0).integers(0, 256, (6, 20, 3072), np.uint8)
    names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
    files = {name: {"data": data, "labels": list(range(10)) * 2} for name, data in zip(names, rows, strict=True)}
    files["batches.meta"] = {"label_names": list("abcdefghij")}
    unpack(tmp_path / "cifar-10-batches-py", {name: pickle.dumps(value) for name, value in files.items()})
    cli("shard", "cifar10", "--root", tmp_path, "--imbalance", "10", "--out", tmp_path / "set")
    made = ShardSet(tmp_path / "set")
    assert made.manifest.splits["train"].counts == [10, 7, 5, 4, 3, 2, 2, 1, 1, 1]
    assert np.array_equal(made.split("test").pixels(0), rows[5, 0].reshape(3, 32, 32).transpose(1, 2, 0))
    assert "36 train images, not 20,431" in made.manifest.differences
