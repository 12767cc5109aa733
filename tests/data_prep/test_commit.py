import pytest

from longtail.data_prep.dataset.shard_set import ShardSet
from tests.samples import fill


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_damaged_tar_of_a_part_is_written_again(cli, tmp_path, holdout):
    out = tmp_path / "set"
    command = ["shard", fill(tmp_path / "in", {"ant": 8, "bee": 6}), "--out", out, "--holdout", holdout, "--workers", 1]
    cli(*command, "--part", "0/1")
    (tar,) = out.rglob("*.tar")
    tar.write_bytes(tar.read_bytes()[::-1])
    cli(*command, fails=f"{tar} is damaged")
    cli(*command)
    assert not ShardSet(out).damaged_files()
