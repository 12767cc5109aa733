import weakref
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.data_prep.storage.cache_dir import clear_cache
from longtail.trainer.config.settings.images import Preprocessing
from longtail.trainer.distributed.group import ProcessGroup
from longtail.trainer.distributed.stopping import Stopped
from longtail.trainer.evaluation.extractor import run_network
from longtail.trainer.evaluation.feature_table import FeatureTable
from longtail.trainer.evaluation.features import FeatureCache
from longtail.trainer.evaluation.inference import infer
from longtail.trainer.model.files import read_model
from tests.group import finish
from tests.helpers import assert_same_weights, job, results, train
from tests.samples import fill
from tests.stub_network import StubLoader, stub_network

pytestmark = pytest.mark.processes

CONTENTS = st.lists(st.sampled_from([*range(1, 40), 2**63 + 5, 2**64 - 1]), min_size=1, max_size=70)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "longtail" / "features"


def computed(network, contents, may_stop=lambda: None, **view):
    """How many images a new run reads to get their features, which must be right."""
    loader = StubLoader(np.array(contents, np.uint64))
    vars(loader).update(view)
    features = FeatureCache(ProcessGroup(), 32, may_stop).of(network, loader)
    torch.testing.assert_close(features[np.arange(len(contents))], network(loader.images(slice(None))).features)
    return loader.read


@given(CONTENTS, CONTENTS, CONTENTS)
def test_only_new_images_are_computed_in_any_order_and_with_copies(first, second, third):
    network, seen = stub_network(), set()
    for contents in (first, second, third):
        assert computed(network, contents) == sum(content not in seen for content in contents)
        seen.update(contents)


def test_other_weights_views_or_precision_are_computed_anew(folder):
    network = stub_network()
    assert [computed(network, [1, 2]) for _ in range(2)] == [2, 0]
    assert computed(network, [1, 2], preprocessing=Preprocessing(fit="pad")) == 2
    assert computed(network, [1, 2], size=3) == 2
    network.autocast = torch.bfloat16
    assert computed(network, [1, 2]) == 2
    network.backbone.net.layer.bias.data[0] += 1
    assert computed(network, [1, 2]) == 2
    network.head.weight.data += 1
    assert computed(network, [1, 2]) == 0


def test_generated_images_and_a_users_own_backbone_are_never_taken_from_disk(folder):
    network = stub_network()
    assert [computed(network, [0, 0, 1]) for _ in range(2)] == [3, 2]
    network.architecture = network.architecture.model_copy(update={"model": "own.py:make"})
    assert [computed(network, [1]) for _ in range(2)] == [1, 1]


def test_the_head_does_not_run(folder):
    network = stub_network()
    network.head.forward = Mock(side_effect=AssertionError)
    assert FeatureCache(ProcessGroup(), 32).of(network, StubLoader([1, 2])).shape == (2, 8)


@given(CONTENTS, st.randoms(use_true_random=False))
def test_any_rows_give_the_features_and_class_sums_of_a_plain_table(contents, random):
    network, loader, cache = stub_network(), StubLoader(np.array(contents, np.uint64)), FeatureCache(ProcessGroup(), 32)
    rows = np.array(random.choices(range(len(contents)), k=9))
    labels, plain = rows % 3, network(loader.images(rows)).features.detach()
    for table in (cache.of(network, loader, rows), cache.of(network, loader).select(rows)):
        torch.testing.assert_close(torch.cat([values for _, values in table.chunks(4)]), plain)
        sums = torch.stack([plain[labels == label].sum(0) for label in range(3)])
        torch.testing.assert_close(table.class_sums(labels, 3, unit_features=False), sums)


@pytest.mark.parametrize("rows", [[1, 3], [0, 5], [-1], [False, False, False]])
def test_a_table_refuses_rows_that_this_rank_lacks(rows):
    features = FeatureTable(ProcessGroup(), 6, np.array([0, 2, 4]), np.arange(3), torch.eye(3))
    assert torch.equal(features[np.array([4, 0])], torch.eye(3)[[2, 0]])
    with pytest.raises(IndexError, match="holds 3 of this table's 6 rows"):
        features[np.array(rows)]
    with pytest.raises(IndexError, match="has 6 rows"):
        features.select(np.array([6]))


def test_only_the_rows_that_overflow_in_float16_are_replaced():
    network = stub_network()
    network.autocast = torch.float16

    def forward(inputs):
        return inputs.half().float() if network.autocast else inputs

    inputs = torch.tensor([[0.1], [1e6]])
    assert run_network(network, forward, inputs).tolist() == [inputs[0].half().tolist(), [1e6]]


def test_a_table_that_the_disk_cannot_hold_is_refused_before_the_pass():
    with pytest.raises(UserError, match="Set TMPDIR"), patch("os.posix_fallocate", side_effect=OSError(28, "Full")):
        computed(stub_network(), [1], Mock(side_effect=AssertionError))


def test_a_stopped_pass_keeps_what_it_had(folder):
    network, third_time = stub_network(), Mock(side_effect=[None, None, Stopped])
    with pytest.raises(Stopped):
        computed(network, range(1, 101), third_time)
    assert computed(network, range(1, 101)) == 100 - 64


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_a_damaged_file_is_replaced(folder, damage):
    network = stub_network()
    computed(network, [1, 2])
    (file,) = folder.glob("*.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    assert [computed(network, [1, 2]) for _ in range(2)] == [2, 0]
    assert not file.exists()


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setenv("LONGTAIL_FEATURE_CACHE_GB", "0.0025")  # two files
    network = stub_network()
    assert [computed(network, [content]) for content in (1, 2, 1, 3, 1, 2)] == [1, 1, 0, 1, 0, 1]
    monkeypatch.setenv("LONGTAIL_FEATURE_CACHE_GB", "0")
    assert computed(network, [2]) == 1
    monkeypatch.setenv("LONGTAIL_FEATURE_CACHE_GB", "8G")
    with pytest.raises(UserError, match="number of gigabytes"):
        computed(network, [2])


def test_a_pass_holds_the_folder_and_does_without_one(folder, capsys):
    kept = []
    computed(stub_network(), [1], lambda: kept.extend(clear_cache()[1]))
    assert kept == [folder]
    assert clear_cache()[0] > 0
    folder.write_text("in the way")
    assert computed(stub_network(), [1]) == 1
    assert "not kept for later runs" in capsys.readouterr().err


def test_no_batch_of_tokens_outlives_the_next():
    batches, alive = [], []

    def first_token(images):
        tokens = np.ones((len(images), 50, 4), np.float32)
        batches.append(weakref.ref(tokens))
        alive.append(sum(batch() is not None for batch in batches))
        return torch.from_numpy(tokens)[:, 0]

    assert infer(StubLoader(range(80)).centres, 80, first_token, 8, ProcessGroup()).shape == (80, 4)
    assert max(alive) <= 2


def test_processes_share_out_the_images_that_the_cache_lacks(cli, folder, tiny_set, tmp_path, no_reports):
    def probe(data, out, size):
        settings = f"pretrained={tmp_path / 'first'}", "epochs=1", "norm=group", "precision=fp32"
        return finish([(job("linear-probe", data, *settings), tmp_path / out)], size)

    train("ce", tiny_set, tmp_path / "first", "epochs=1", "norm=group")
    probe(tiny_set, "old", 1)
    cli("shard", tiny_set, fill(tmp_path / "new" / "train", {"ant": 3}, first=500).parent, "--out", tmp_path / "grown")
    assert "Features of 68 images: 3 computed" in probe(tmp_path / "grown", "two", 2)
    clear_cache()
    assert "Features of 68 images: 68 computed" in probe(tmp_path / "grown", "one", 1)
    assert_same_weights(tmp_path / "one", tmp_path / "two", 1e-3)  # of weights in the tens


def test_two_processes_train_a_head_on_cached_features_as_one_does(folder, tiny_set, tmp_path, no_reports):
    head = "{name: head, freeze: backbone, update_bn: false, cache_features: true}"
    settings = "epochs=1", "norm=group", f"stages=[{{name: means, action: class-means, head: cosine}}, {head}]"
    one = train("ce", tiny_set, tmp_path / "one", *settings)
    finish([(job("ce", tiny_set, *settings), tmp_path / "two")], 2)
    assert_same_weights(one, tmp_path / "two", 1e-5)
    extras = [read_model(run).extras for run in (one, tmp_path / "two")]
    torch.testing.assert_close(*extras)
    assert results(one)["per_class"] == results(tmp_path / "two")["per_class"]
