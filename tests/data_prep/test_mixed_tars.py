"""Tars that a streaming reader can train from, even if the source could only be read class by class."""

import io
import json

import numpy as np
import pytest
import webdataset
from PIL import Image

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding import regrouping
from tests.helpers import contents
from tests.samples import fill, write_tar

COUNTS = {f"class{number:02d}": 32 for number in range(12)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("ordered") / "photos", COUNTS)
    return folder, write_tar(folder.with_suffix(".tar"), dict(sorted(contents(folder).items())))


def streamed(folder, split):
    """Return each tar's samples, as the webdataset library reads them."""
    tars = sorted(folder.glob(f"{split}-*.tar"))
    return [list(webdataset.WebDataset(str(tar), shardshuffle=False)) for tar in tars]


@pytest.mark.parametrize("holdout", [0, 0.25])
def test_the_tars_of_an_archive_in_class_order_are_mixed(cli, sources, tmp_path, monkeypatch, holdout):
    monkeypatch.setattr(regrouping, "TARS_MIXED_TOGETHER", 8)
    folder, archive = sources
    for name, source, workers in (("folder", folder, 1), ("archive", archive, 1), ("again", archive, 2)):
        cli("shard", source, "--out", tmp_path / name, "--holdout", holdout, "--workers", workers)
    assert contents(tmp_path / "archive") == contents(tmp_path / "again")
    shard_set = ShardSet(tmp_path / "archive")
    assert shard_set.manifest.fingerprint == ShardSet(tmp_path / "folder").manifest.fingerprint
    cli("inspect", tmp_path / "archive", "--verify")

    seen = []
    for name in shard_set.manifest.splits:
        split, tars = shard_set.split(name), streamed(tmp_path / "archive", name)
        assert min(len({sample["cls"] for sample in tar}) for tar in tars) >= 5
        assert max(map(len, tars)) <= 16
        rows = {source: row for row, source in enumerate(split.sources())}
        for sample in (sample for tar in tars for sample in tar):
            seen.append(source := json.loads(sample["json"])["source"])
            assert shard_set.classes[int(sample["cls"])] == source.partition("/")[0]
            assert np.array_equal(Image.open(io.BytesIO(sample["png"])), Image.open(folder / source))
            assert split.read(rows[source]) == sample["png"]
    assert sorted(seen) == sorted(contents(folder))


def test_tars_that_are_already_mixed_are_not_written_again(cli, sources, tmp_path, monkeypatch):
    monkeypatch.delattr(regrouping, "_copy")
    cli("shard", sources[0], "--out", tmp_path / "set", "--holdout", 0, "--workers", 1)
