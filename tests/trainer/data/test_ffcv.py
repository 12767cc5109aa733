import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from longtail.common.errors import UserError
from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.trainer.config.settings.images import Augment, Preprocessing
from longtail.trainer.data.loader import Loader
from tests.helpers import assert_same_weights, contents, job, need_extra, results, train
from tests.trainer.data.test_loader import CPU, THREE_VIEWS, loaded, steps_over, viewed

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def beton(cli, tmp_path):
    need_extra("ffcv")

    def convert(source):
        cli("shard", source, "--format", "ffcv", "--out", tmp_path / "beton")
        torch.set_num_threads(1)
        return tmp_path / "beton"

    return convert


@pytest.fixture
def colour_coded(tmp_path):
    """Image i is of the plain colour (6i, 255 - 6i, 0) and of class i // 10. Every second one is a PNG."""
    for number in range(40):
        folder = tmp_path / "source" / "train" / f"class{number // 10}"
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.new("RGB", (70 + number, 90), (6 * number, 255 - 6 * number, 0))
        image.save(folder / f"{number:02d}.{'png' if number % 2 else 'jpg'}", quality=98)
    return tmp_path / "source"


def ids_in(images):
    return (images[..., 0, :, :].float().mean((-1, -2)) / 6).round().long().tolist()


def test_stock_ffcv_opens_it(beton, colour_coded):
    path = beton(colour_coded) / "train.beton"
    from ffcv.fields.decoders import CenterCropRGBImageDecoder, IntDecoder
    from ffcv.loader import Loader as StockLoader

    pipelines = {"image": [CenterCropRGBImageDecoder((8, 8), 0.5)], "label": [IntDecoder()]}
    ((images, labels),) = StockLoader(str(path), 40, num_workers=1, pipelines=pipelines)
    assert ids_in(torch.from_numpy(images).permute(0, 3, 1, 2)) == list(range(40))
    assert labels.ravel().tolist() == [number // 10 for number in range(40)]


def test_tars_and_beton_give_the_same_images_at_every_step(cli, beton, colour_coded, tmp_path):
    cli("shard", colour_coded, "--out", tmp_path / "tars")
    sets = [ShardSet(folder) for folder in (tmp_path / "tars", beton(colour_coded))]
    assert sets[0].manifest.fingerprint == sets[1].manifest.fingerprint
    rows = np.random.default_rng(0).integers(40, size=(9, 134))
    for one in sets:
        assert ids_in(loaded(one.folder, steps_over(*rows), Augment(), slice(0, 67))) == rows[:, :67].tolist()
        assert one.split("train").labels.tolist() == [number // 10 for number in range(40)]


def test_crops_are_the_plans_and_damage_is_named(beton, photo_set):
    folder, steps = beton(photo_set), steps_over(range(8), [3] * 8)
    padded = (viewed(one, steps, THREE_VIEWS, fit="pad") for one in (folder, photo_set))
    assert torch.equal(*padded)
    loader = Loader(ShardSet(folder).split("train"), 32, Preprocessing(fit="squash"), CPU, workers=2)
    ours = torch.stack([torch.stack(views) for _, views in loader.views(steps, slice(None), THREE_VIEWS)])
    assert loader._beton_readers
    assert (ours.float() - viewed(photo_set, steps, THREE_VIEWS, fit="squash")).abs().mean() < 2
    with (folder / "train.beton").open("r+b") as file:
        file.seek(int(loader.store.index["offset"][3]) + 700)
        file.write(b"damage")
    with pytest.raises(UserError, match=r"train\.beton is damaged"):
        list(loader.views(steps, slice(None), THREE_VIEWS))


def test_a_recipe_with_generated_images_resumes_inside_an_epoch(beton, photo_set, tmp_path):
    from tests.group import Fault, run_group

    folder, settings = beton(photo_set), ("stages.cam.action.cap=6",)
    before = contents(folder)
    unbroken = train("cam-drs", folder, tmp_path / "unbroken", *settings)
    run_group([(job("cam-drs", folder, *settings), tmp_path / "run")], fault=Fault("term", "plain", count=3))
    assert not (tmp_path / "run" / "results.json").exists()
    assert_same_weights(train("cam-drs", folder, tmp_path / "run", *settings), unbroken)
    assert results(unbroken)["stages"][-1]["steps"]
    assert contents(folder) == before


def test_a_beton_set_converts_back(cli, beton, tiny_set, tmp_path):
    cli("shard", shutil.copytree(beton(tiny_set), tmp_path / "copy"), "--out", tmp_path / "back")
    assert (
        json.loads(cli("inspect", tmp_path / "back", "--json").out)["fingerprint"]
        == ShardSet(tiny_set).manifest.fingerprint
    )


def test_without_the_extra_the_error_says_what_to_install(cli, tiny_set, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    cli("shard", tiny_set, "--format", "ffcv", "--out", tmp_path / "beton", fails="pip install '.[ffcv]'")
