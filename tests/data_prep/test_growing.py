import json
import shutil
import tarfile

from hypothesis import given
from hypothesis import strategies as st

from longtail.data_prep.shard_set import ShardSet
from longtail.data_prep.sharding.splits import stored_file
from longtail.data_prep.sharding.tar_writer import member_header
from tests.data_prep.test_images import with_secrets
from tests.helpers import ROOT, contents
from tests.samples import fill, picture

FORMAT_1 = ROOT / "tests" / "data" / "format-1" / "set"


def stored_images(folder):
    """The split, class and bytes of every image."""
    shard_set = ShardSet(folder)
    splits = [shard_set.split(name) for name in shard_set.manifest.splits]
    return {
        (split.name, shard_set.classes[label], split.read(row))
        for split in splits
        for row, label in enumerate(split.labels)
    }


def as_version_1(folder):
    manifest = json.loads((folder / "manifest.json").read_text()) | {"version": 1}
    for split in manifest["splits"].values():
        del split["signatures"], split["groups"]
        split["sources"] = stored_file(folder / split["sources"]["name"]).model_dump()
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_images_of_one_name_all_outlast_sharding_again(cli, tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    (old / "train.sources.jsonl").write_text('"x (2)"\n' + '"x"\n' * 7)
    manifest = json.loads((old / "manifest.json").read_text())
    manifest["splits"]["train"]["sources"] = stored_file(old / "train.sources.jsonl").model_dump()
    (old / "manifest.json").write_text(json.dumps(manifest))
    cli("shard", old, "--out", tmp_path / "set")
    assert stored_images(tmp_path / "set") == stored_images(FORMAT_1)
    assert len(set(ShardSet(tmp_path / "set").split("train").sources())) == 8


def test_metadata_in_a_set_of_version_1_does_not_reach_its_copy(cli, tmp_path, monkeypatch):
    source = fill(tmp_path / "in", {"a": 3, "b": 3})
    (source / "a" / "home.jpg").write_bytes(with_secrets("JPEG", picture(7, 7)))
    with monkeypatch.context() as patch:
        patch.setattr("longtail.data_prep.images.bare_jpeg", bytes)
        cli("shard", source, "--out", tmp_path / "old", "--workers", 1)
    as_version_1(tmp_path / "old")
    cli("shard", tmp_path / "old", "--out", tmp_path / "set")
    assert [b"SECRET" in b"".join(contents(tmp_path / name).values()) for name in ("old", "set")] == [True, False]
    assert ShardSet(tmp_path / "set").manifest.fingerprint == ShardSet(tmp_path / "old").manifest.fingerprint


def test_a_split_can_be_added_to_a_set_of_version_1(cli, tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "set")
    cli("shard", fill(tmp_path / "in", {"a": 2, "b": 2}, first=70), "--out", out, "--split", "val")
    assert stored_images(FORMAT_1) < stored_images(out)
    assert (ShardSet(out).manifest.version, ShardSet(out).manifest.white_level) == (2, 0)


@given(st.sampled_from(["000000001.jpg", "123456789.json"]), st.integers(0, 1 << 30))
def test_a_header_is_what_tarfile_writes(name, size):
    expected = tarfile.TarInfo(name)
    expected.size = size
    assert member_header(name, size) == expected.tobuf(tarfile.USTAR_FORMAT)
