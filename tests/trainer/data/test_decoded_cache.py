import gc
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longtail.data_prep.dataset.shard_set import ImageStore, ShardSet
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.data import decoded_cache
from longtail.trainer.data.array_cache import HEADER_BYTES, ArrayCache
from longtail.trainer.data.decoded_cache import DecodedCache, cache_limit
from longtail.trainer.data.loader import Loader
from tests.helpers import ROOT, assert_same_weights, train
from tests.trainer.data.test_loader import CPU, THREE_VIEWS, steps_over, viewed

SIZE = 66  # too large for the images to stay resident
PLENTY = 1 << 30
STEPS = steps_over(*np.random.default_rng(0).integers(65, size=(4, 40)))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def decodes(monkeypatch):
    rows, decoded = [], ImageStore.decoded
    monkeypatch.setattr(ImageStore, "decoded", lambda store, row, *more: rows.append(row) or decoded(store, row, *more))
    return rows


def cache_files(scratch):
    return list(scratch.glob("longtail-decoded-*/*"))


def through(cache, folder, steps=STEPS, **options):
    return viewed(folder, steps, THREE_VIEWS, size=SIZE, cache=cache, **options)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.processes)])
def test_the_pixels_are_the_same_and_a_second_rank_decodes_nothing(photo_set, decodes, workers):
    expected, first_rank = through(None, photo_set), DecodedCache(PLENTY)
    assert torch.equal(through(first_rank, photo_set, workers=workers), expected)
    decodes.clear()
    assert torch.equal(through(DecodedCache(PLENTY), photo_set), expected)
    assert decodes == []


def test_a_small_cache_holds_the_rarest_classes_and_keeps_its_limit(photo_set, decodes, scratch):
    split = ShardSet(photo_set).split("train")
    sizes = np.bincount(split.labels)[split.labels]
    is_rare = sizes < sizes.max()
    limit = int((HEADER_BYTES + 3 * split.index["height"].astype(int) * split.index["width"])[is_rare].sum())
    cache, everything = DecodedCache(limit), steps_over(range(len(split)))
    expected = through(cache, photo_set, everything)
    decodes.clear()
    assert torch.equal(through(cache, photo_set, everything), expected)
    assert decodes == np.flatnonzero(~is_rare).tolist()
    assert [file.stat().st_size for file in cache_files(scratch)] == [limit]


def test_only_vals_views_are_cached_and_each_preprocessing_has_its_own(photo_set, decodes):
    shard_set, rows = ShardSet(photo_set), [np.arange(5)]
    val, other = shard_set.split("test"), shard_set.split("train")
    cache = DecodedCache(PLENTY, val, SIZE)
    for store, fit, decoded_again in ((val, "crop", 0), (val, "squash", 0), (other, "crop", 5)):
        (expected,) = Loader(store, SIZE, Preprocessing(fit=fit), CPU).evaluation(rows)
        for _ in range(2):
            decodes.clear()
            (found,) = Loader(store, SIZE, Preprocessing(fit=fit), CPU, cache=cache).evaluation(rows)
            assert torch.equal(found, expected)
        assert len(decodes) == decoded_again


@pytest.mark.processes
def test_validation_forks_workers_only_until_its_views_are_cached(photo_set):
    val = ShardSet(photo_set).split("test")
    loader = Loader(val, SIZE, Preprocessing(), CPU, workers=1, cache=DecodedCache(PLENTY, val, SIZE))
    with mock.patch("os.fork", wraps=os.fork) as fork:
        first, again = (list(loader.evaluation([np.arange(3), np.arange(3, 5)])) for _ in range(2))
        assert fork.call_count == 1
        list(loader.evaluation([np.arange(6)]))
        assert fork.call_count == 2
    torch.testing.assert_close(first, again)


@given(st.lists(st.tuples(st.integers(0, 150), st.binary(min_size=1, max_size=20)), max_size=3), st.integers(0, 200))
def test_a_damaged_file_gives_the_right_array_or_a_miss(writes, length):
    arrays = np.random.default_rng(0).integers(256, size=(4, 3, 3, 3), dtype=np.uint8)
    cache = ArrayCache("damaged", np.full((4, 3), 3), np.arange(4), np.arange(4), PLENTY)
    for row, array in enumerate(arrays):
        cache.write(row, array)
    before = cache.path.read_bytes()
    with cache.path.open("rb+") as file:
        for offset, data in writes:
            file.seek(offset)
            file.write(data)
        file.truncate(length)
    after = cache.path.read_bytes()
    for row, array in enumerate(arrays):
        slot = slice(row * (HEADER_BYTES + 27), (row + 1) * (HEADER_BYTES + 27))
        assert np.array_equal(cache.read(row), array if before[slot] == after[slot] else None)


def test_damaged_slots_are_decoded_again_and_repaired(photo_set, decodes, scratch):
    cache = DecodedCache(PLENTY)
    expected = through(cache, photo_set)
    (file,) = cache_files(scratch)
    damaged = np.fromfile(file, np.uint8)
    damaged[1000::5000] ^= 1
    damaged.tofile(file)
    assert torch.equal(through(cache, photo_set), expected)
    decodes.clear()
    through(cache, photo_set)
    assert decodes == []


def test_the_last_user_deletes_the_file_and_a_killed_runs_file_goes_too(photo_set, scratch):
    first, second = DecodedCache(PLENTY), DecodedCache(PLENTY)
    through(first, photo_set)
    (file,) = cache_files(scratch)
    file.with_name("left-by-a-killed-run").write_bytes(b"pixels")
    through(second, photo_set)
    del first
    gc.collect()
    assert cache_files(scratch) == [file]
    del second
    gc.collect()
    assert cache_files(scratch) == []


def test_loading_goes_on_without_a_temporary_folder(photo_set, scratch, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_TMPDIR", str(scratch / "missing"))
    assert torch.equal(through(DecodedCache(PLENTY), photo_set), through(None, photo_set))
    assert "Set TMPDIR" in capsys.readouterr().err


def test_auto_takes_half_of_the_jobs_memory_and_only_for_a_gpu(monkeypatch):
    monkeypatch.setattr(decoded_cache, "usable_memory", lambda: 64_000)
    assert [cache_limit("auto", torch.device(name)) for name in ("cuda", "cpu")] == [32_000, 0]
    assert cache_limit(1.5, CPU) == 1_500_000_000


ON_A_SMALL_DISK = """
import os, shutil, subprocess, sys, torch
from tests.trainer.data.test_decoded_cache import PLENTY, DecodedCache, through

scratch, expected = os.environ["SLURM_TMPDIR"], through(None, sys.argv[1])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", scratch], check=True)
cache = DecodedCache(PLENTY)
assert torch.equal(through(cache, sys.argv[1]), expected)
assert 50_000 < shutil.disk_usage(scratch).free < 110_000
subprocess.run(["dd", "if=/dev/zero", f"of={scratch}/filler"], capture_output=True)
assert shutil.disk_usage(scratch).free == 0
assert torch.equal(through(cache, sys.argv[1]), expected)
"""


@pytest.mark.processes
def test_it_leaves_half_of_the_disk_free_and_survives_a_full_one(photo_set):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*own_mounts, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    command = [*own_mounts, sys.executable, "-c", ON_A_SMALL_DISK, photo_set]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.processes
def test_a_worker_killed_while_it_writes_changes_no_weight(photo_set, tmp_path, monkeypatch, no_reports, decodes):
    settings, pwritev, parent = (f"image_size={SIZE}", "checkpoint_steps=1"), os.pwritev, os.getpid()
    train("drs", photo_set, tmp_path / "plain", *settings)
    plain_decodes, writes = len(decodes), []

    def die_half_way(descriptor, buffers, offset):
        writes.append(offset)
        if len(writes) < 40:
            return pwritev(descriptor, buffers, offset)
        pwritev(descriptor, [buffers[0], bytes(buffers[1])[:100]], offset)
        assert os.getpid() != parent
        os.kill(os.getpid(), signal.SIGKILL)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", die_half_way)
        with pytest.raises(RuntimeError, match="DataLoader worker") as _keeps_the_file_open:
            train("drs", photo_set, tmp_path / "cached", *settings, "decoded_cache_gb=1", "workers=1")
    decodes.clear()
    train("drs", photo_set, tmp_path / "cached", *settings, "decoded_cache_gb=1")
    assert_same_weights(tmp_path / "plain", tmp_path / "cached")
    assert len(decodes) < plain_decodes - 65
